use ibverbs::*;

pub fn case(qp: &mut QueuePair, frozen: FrozenBuffer) {
    qp.post_send(frozen, 0).unwrap();
}
