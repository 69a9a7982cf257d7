// EFA follows a null pointer for an index that is not in the address vector.
use efa::{Endpoint, Peer};

pub fn case(endpoint: &mut Endpoint, peer: &Peer) {
    let _ = endpoint.post_send(peer.as_raw(), (), 0);
}

fn main() {}
