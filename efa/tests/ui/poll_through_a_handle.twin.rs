use efa::CompletionQueue;

pub fn case(cq: &mut CompletionQueue) {
    let _ = cq.poll();
}
