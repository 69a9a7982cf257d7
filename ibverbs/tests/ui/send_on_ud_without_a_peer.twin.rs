use ibverbs::*;

pub fn case(qp: &mut QueuePair<Ud>, peer: &Peer) {
    qp.post_send(peer, (), 0).unwrap();
}
