use efa::CompletionQueue;

pub fn case(cq: &mut CompletionQueue) {
    let cq = std::sync::Mutex::new(cq);
    std::thread::scope(|scope| {
        scope.spawn(|| cq.lock().unwrap().poll().map(Iterator::count));
        scope.spawn(|| cq.lock().unwrap().poll().map(Iterator::count));
    });
}
