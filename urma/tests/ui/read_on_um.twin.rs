use urma::{Buffer, Jetty, RemoteSlice, Target};

pub fn case(jetty: &mut Jetty<urma::Rm>, to: &Target<urma::Rm>, sink: Buffer, from: RemoteSlice) {
    let _ = jetty.post_read(to, sink, from, 0);
}
