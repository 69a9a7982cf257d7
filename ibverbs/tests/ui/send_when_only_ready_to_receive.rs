// Its send queue is not running yet.
use ibverbs::*;

pub fn case(qp: QueuePair<Rc, ReadyToReceive>) {
    qp.batch().post_send((), 0).unwrap();
}

fn main() {}
