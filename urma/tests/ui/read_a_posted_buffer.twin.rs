use urma::{Buffer, Jetty};

pub fn case(jetty: &mut Jetty, buffer: Buffer) {
    println!("{}", buffer[0]);
    jetty.post_recv(buffer, 0).unwrap();
}
