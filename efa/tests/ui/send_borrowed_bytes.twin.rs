use efa::{Endpoint, Peer};

pub fn case(endpoint: &mut Endpoint, peer: &Peer, bytes: &[u8]) {
    let _ = endpoint.post_send_inline(peer, bytes, 0, &efa::SendOptions::new());
}
