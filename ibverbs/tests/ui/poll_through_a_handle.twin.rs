use ibverbs::*;

pub fn case(cq: &mut CompletionQueue) {
    drop(cq.poll());
}
