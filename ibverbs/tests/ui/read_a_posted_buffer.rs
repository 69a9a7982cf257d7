// The device may be writing a posted buffer.
use ibverbs::*;

pub fn case(qp: &mut QueuePair, buffer: Buffer) {
    qp.post_recv(buffer, 0).unwrap();
    println!("{}", buffer.len());
}

fn main() {}
