use efa::{Endpoint, Peer};

pub fn case(endpoint: &mut Endpoint, peer: &Peer) {
    let _ = endpoint.post_send(peer, (), 0);
}
