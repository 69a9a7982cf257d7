// Others may be reading a frozen buffer.
use ibverbs::*;

pub fn case(qp: &mut QueuePair, frozen: FrozenBuffer) {
    qp.post_recv(frozen, 0).unwrap();
}

fn main() {}
