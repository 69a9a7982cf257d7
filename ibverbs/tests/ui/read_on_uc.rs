// UC has no reads.
use ibverbs::*;

pub fn case(qp: &mut QueuePair<Uc>, buffer: Buffer, remote: RemoteSlice) {
    qp.post_read(buffer, remote, 0).unwrap();
}

fn main() {}
