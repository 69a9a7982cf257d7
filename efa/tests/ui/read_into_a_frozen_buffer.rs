// Others may be reading a frozen buffer.
use efa::{Buffer, Endpoint, Peer, RemoteSlice};

pub fn case(endpoint: &mut Endpoint, peer: &Peer, buffer: Buffer, from: RemoteSlice) {
    let _ = endpoint.post_read(peer, buffer.freeze(), from, 0);
}

fn main() {}
