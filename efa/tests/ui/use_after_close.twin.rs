use efa::{CompletionQueue, Endpoint};

pub fn case(mut endpoint: Endpoint, cq: &mut CompletionQueue) {
    let _ = endpoint.post_recv((), 0);
    let _ = endpoint.close([cq]);
}
