use ibverbs::*;

pub fn case(qp: QueuePair<Rc, ReadyToReceive>) {
    qp.ready_to_send(&ConnectOptions::new()).unwrap().batch().post_send((), 0).unwrap();
}
