// A handle can be cloned, so it cannot poll.
use ibverbs::*;

pub fn case(cq: &mut CompletionQueue) {
    drop(cq.handle().poll());
}

fn main() {}
