// Soft-RoCE would refuse the send, and run it later all the same.
use ibverbs::*;

pub fn case(qp: QueuePair<Rc, Init>, peer: &QueuePairDescriptor) {
    let _ = peer;
    qp.post_send((), 0).unwrap();
}

fn main() {}
