use urma::{Jetty, Target};

pub fn case(jetty: &mut Jetty, target: &Target) {
    let batch = jetty.batch();
    let _ = batch.submit();
    let _ = jetty.post_send(target, (), 0);
}
