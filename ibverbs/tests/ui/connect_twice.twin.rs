use ibverbs::*;

pub fn case(qp: QueuePair, cq: &mut CompletionQueue, peer: &QueuePairDescriptor) {
    qp.reset([cq]).unwrap().0.connect(peer).unwrap();
}
