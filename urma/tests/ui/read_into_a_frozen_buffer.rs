// Others may be reading a frozen buffer.
use urma::{Buffer, Jetty, RemoteSlice, Target};

pub fn case(jetty: &mut Jetty, to: &Target, buffer: Buffer, remote: RemoteSlice) {
    let _ = jetty.post_read(to, buffer.freeze(), remote, 0);
}

fn main() {}
