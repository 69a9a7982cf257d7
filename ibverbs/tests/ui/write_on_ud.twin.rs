use ibverbs::*;

pub fn case(qp: &mut QueuePair<Ud>, peer: &Peer, remote: RemoteSlice) {
    let _ = remote;
    qp.post_send(peer, (), 0).unwrap();
}
