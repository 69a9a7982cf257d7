// A target is imported for one mode.
use urma::{Jetty, Target};

pub fn case(jetty: &mut Jetty<urma::Rm>, target: &Target<urma::Um>) {
    let _ = jetty.post_send(target, (), 0);
}

fn main() {}
