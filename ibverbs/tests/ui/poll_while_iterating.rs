// The next poll would overwrite the records that are being read.
use ibverbs::*;

pub fn case(cq: &mut CompletionQueue) {
    let mut first = cq.poll().unwrap();
    drop(cq.poll());
    drop(first.next());
}

fn main() {}
