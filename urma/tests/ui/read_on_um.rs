// UM only sends, and the driver does not check.
use urma::{Buffer, Jetty, RemoteSlice, Target};

pub fn case(jetty: &mut Jetty<urma::Um>, to: &Target<urma::Um>, sink: Buffer, from: RemoteSlice) {
    let _ = jetty.post_read(to, sink, from, 0);
}

fn main() {}
