// A batch can withdraw its requests only while they are the newest.
use urma::{Jetty, Target};

pub fn case(jetty: &mut Jetty, target: &Target) {
    let batch = jetty.batch();
    let _ = jetty.post_send(target, (), 0);
    let _ = batch.submit();
}

fn main() {}
