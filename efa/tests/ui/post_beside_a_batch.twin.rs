use efa::{Endpoint, Peer};

pub fn case(endpoint: &mut Endpoint, peer: &Peer) {
    let batch = endpoint.batch();
    let _ = batch.submit();
    let _ = endpoint.post_send(peer, (), 0);
}
