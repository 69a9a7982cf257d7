use ibverbs::*;

pub fn case(qp: &mut QueuePair, buffer: Buffer) {
    println!("{}", buffer.len());
    qp.post_recv(buffer, 0).unwrap();
}
