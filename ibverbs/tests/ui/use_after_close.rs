// A closed queue pair is gone.
use ibverbs::*;

pub fn case(mut qp: QueuePair, cq: &mut CompletionQueue) {
    qp.close([cq]).unwrap();
    qp.post_send((), 0).unwrap();
}

fn main() {}
