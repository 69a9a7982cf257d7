// The borrow could end while the device still reads the bytes.
use urma::{Jetty, Target};

pub fn case(jetty: &mut Jetty, to: &Target, bytes: &[u8]) {
    let _ = jetty.post_send(to, bytes, 0);
}

fn main() {}
