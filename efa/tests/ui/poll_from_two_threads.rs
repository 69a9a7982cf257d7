// Two pollers on one queue would free a buffer twice.
use efa::CompletionQueue;

pub fn case(cq: &mut CompletionQueue) {
    std::thread::scope(|scope| {
        scope.spawn(|| cq.poll().map(Iterator::count));
        scope.spawn(|| cq.poll().map(Iterator::count));
    });
}

fn main() {}
