// Others may be reading a frozen buffer.
use efa::{Buffer, Endpoint};

pub fn case(endpoint: &mut Endpoint, buffer: Buffer) {
    let _ = endpoint.post_recv(buffer.freeze(), 0);
}

fn main() {}
