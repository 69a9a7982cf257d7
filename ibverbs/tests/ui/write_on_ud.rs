// UD only sends.
use ibverbs::*;

pub fn case(qp: &mut QueuePair<Ud>, peer: &Peer, remote: RemoteSlice) {
    let _ = peer;
    qp.post_write((), remote, 0).unwrap();
}

fn main() {}
