use efa::{Buffer, Endpoint};

pub fn case(endpoint: &mut Endpoint, buffer: Buffer) {
    let _ = endpoint.post_recv(buffer, 0);
}
