use urma::{CompletionQueue, Jetty};

pub fn case(mut jetty: Jetty, cq: &mut CompletionQueue) {
    let _ = jetty.post_recv((), 0);
    let _ = jetty.close([cq]);
}
