// A closed jetty's handle is freed.
use urma::{CompletionQueue, Jetty};

pub fn case(mut jetty: Jetty, cq: &mut CompletionQueue) {
    let _ = jetty.close([cq]);
    let _ = jetty.post_recv((), 0);
}

fn main() {}
