// A second poll would overwrite the records of the first.
use efa::CompletionQueue;

pub fn case(cq: &mut CompletionQueue) {
    let first = cq.poll().unwrap();
    let _ = cq.poll();
    first.for_each(drop);
}

fn main() {}
