use ibverbs::*;

pub fn case(qp: &mut QueuePair, frozen: FrozenBuffer, remote: RemoteSlice) {
    qp.post_write(frozen, remote, 0).unwrap();
}
