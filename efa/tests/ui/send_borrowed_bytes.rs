// The borrow could end while the NIC still reads the bytes.
use efa::{Endpoint, Peer};

pub fn case(endpoint: &mut Endpoint, peer: &Peer, bytes: &[u8]) {
    let _ = endpoint.post_send(peer, bytes, 0);
}

fn main() {}
