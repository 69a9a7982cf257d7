// A handle lets other threads create the endpoint, never poll.
use efa::CompletionQueue;

pub fn case(cq: &mut CompletionQueue) {
    let _ = cq.handle().poll();
}

fn main() {}
