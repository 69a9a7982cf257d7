use urma::{Buffer, Jetty};

pub fn case(jetty: &mut Jetty, buffer: Buffer) {
    let _ = jetty.post_recv(buffer, 0);
}
