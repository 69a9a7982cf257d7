use ibverbs::*;

pub fn case(mut qp: QueuePair, cq: &mut CompletionQueue) {
    qp.post_send((), 0).unwrap();
    qp.close([cq]).unwrap();
}
