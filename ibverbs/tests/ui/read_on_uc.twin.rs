use ibverbs::*;

pub fn case(qp: &mut QueuePair<Uc>, buffer: Buffer, remote: RemoteSlice) {
    qp.post_write(buffer, remote, 0).unwrap();
}
