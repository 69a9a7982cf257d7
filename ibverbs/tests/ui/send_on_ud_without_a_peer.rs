// The driver would follow a null address handle.
use ibverbs::*;

pub fn case(qp: &mut QueuePair<Ud>, peer: &Peer) {
    let _ = peer;
    qp.post_send((), 0).unwrap();
}

fn main() {}
