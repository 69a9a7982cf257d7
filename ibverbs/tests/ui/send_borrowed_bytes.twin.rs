use ibverbs::*;

pub fn case(qp: &mut QueuePair, buffer: Buffer) {
    qp.post_send(buffer, 0).unwrap();
}
