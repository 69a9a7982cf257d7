// Others may be reading a frozen buffer.
use urma::{Buffer, Jetty};

pub fn case(jetty: &mut Jetty, buffer: Buffer) {
    let _ = jetty.post_recv(buffer.freeze(), 0);
}

fn main() {}
