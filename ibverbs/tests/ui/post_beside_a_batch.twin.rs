use ibverbs::*;

pub fn case(qp: &mut QueuePair) {
    let batch = qp.batch();
    batch.submit().unwrap();
    qp.post_send((), 0).unwrap();
}
