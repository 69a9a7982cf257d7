use urma::{Buffer, Jetty, RemoteSlice, Target};

pub fn case(jetty: &mut Jetty, to: &Target, buffer: Buffer, remote: RemoteSlice) {
    let _ = jetty.post_write(to, buffer.freeze(), remote, 0);
}
