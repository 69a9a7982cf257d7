// A handle lets other threads create queues, never poll.
use urma::CompletionQueue;

pub fn case(cq: &mut CompletionQueue) {
    let _ = cq.handle().poll();
}

fn main() {}
