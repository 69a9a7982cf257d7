use urma::{Jetty, Target};

pub fn case(jetty: &mut Jetty<urma::Rm>, target: &Target<urma::Rm>) {
    let _ = jetty.post_send(target, (), 0);
}
