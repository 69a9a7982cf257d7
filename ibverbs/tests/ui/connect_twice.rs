// A connected queue pair must be reset first.
use ibverbs::*;

pub fn case(qp: QueuePair, cq: &mut CompletionQueue, peer: &QueuePairDescriptor) {
    let _ = cq;
    qp.connect(peer).unwrap();
}

fn main() {}
