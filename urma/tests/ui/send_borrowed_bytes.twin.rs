use urma::{Jetty, Target};

pub fn case(jetty: &mut Jetty, to: &Target, bytes: &[u8]) {
    let _ = jetty.post_send_inline(to, bytes, 0, &Default::default());
}
