use efa::{Buffer, Endpoint};

pub fn case(endpoint: &mut Endpoint, buffer: Buffer) {
    println!("{}", buffer[0]);
    endpoint.post_recv(buffer, 0).unwrap();
}
