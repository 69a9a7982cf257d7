// A borrow could end before the device is done.
use ibverbs::*;

pub fn case(qp: &mut QueuePair, buffer: Buffer) {
    qp.post_send(&buffer, 0).unwrap();
}

fn main() {}
