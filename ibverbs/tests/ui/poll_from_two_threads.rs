// Two pollers could free one buffer twice.
use ibverbs::*;

pub fn case(mut cq: CompletionQueue) {
    std::thread::scope(|scope| {
        scope.spawn(|| drop(cq.poll()));
        scope.spawn(|| drop(cq.poll()));
    });
}

fn main() {}
