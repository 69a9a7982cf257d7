use efa::{Buffer, Endpoint, Peer, RemoteSlice};

pub fn case(endpoint: &mut Endpoint, peer: &Peer, buffer: Buffer, to: RemoteSlice) {
    let _ = endpoint.post_write(peer, buffer.freeze(), to, 0);
}
