use ibverbs::*;

pub fn case(qp: QueuePair<Rc, Init>, peer: &QueuePairDescriptor) {
    qp.connect(peer).unwrap().post_send((), 0).unwrap();
}
