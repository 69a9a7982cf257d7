use ibverbs::*;

pub fn case(mut cq: CompletionQueue) {
    std::thread::scope(|scope| {
        scope.spawn(|| drop(cq.poll()));
    });
}
