// Others may be reading a frozen buffer.
use ibverbs::*;

pub fn case(qp: &mut QueuePair, frozen: FrozenBuffer, remote: RemoteSlice) {
    qp.post_read(frozen, remote, 0).unwrap();
}

fn main() {}
