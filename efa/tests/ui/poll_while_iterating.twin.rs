use efa::CompletionQueue;

pub fn case(cq: &mut CompletionQueue) {
    let first: Vec<_> = cq.poll().unwrap().collect();
    let _ = cq.poll();
    first.into_iter().for_each(drop);
}
