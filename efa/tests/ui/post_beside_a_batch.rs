// A batch can withdraw its requests only while they are the newest.
use efa::{Endpoint, Peer};

pub fn case(endpoint: &mut Endpoint, peer: &Peer) {
    let batch = endpoint.batch();
    let _ = endpoint.post_send(peer, (), 0);
    let _ = batch.submit();
}

fn main() {}
