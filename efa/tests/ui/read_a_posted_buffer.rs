// The device may be writing a posted buffer.
use efa::{Buffer, Endpoint};

pub fn case(endpoint: &mut Endpoint, buffer: Buffer) {
    endpoint.post_recv(buffer, 0).unwrap();
    println!("{}", buffer[0]);
}

fn main() {}
