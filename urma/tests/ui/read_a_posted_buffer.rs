// The device may be writing a posted buffer.
use urma::{Buffer, Jetty};

pub fn case(jetty: &mut Jetty, buffer: Buffer) {
    jetty.post_recv(buffer, 0).unwrap();
    println!("{}", buffer[0]);
}

fn main() {}
