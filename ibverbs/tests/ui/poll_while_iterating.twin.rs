use ibverbs::*;

pub fn case(cq: &mut CompletionQueue) {
    let kept = cq.poll().unwrap().next();
    drop(cq.poll());
    drop(kept);
}
