// A closed endpoint's handle is freed.
use efa::{CompletionQueue, Endpoint};

pub fn case(mut endpoint: Endpoint, cq: &mut CompletionQueue) {
    let _ = endpoint.close([cq]);
    let _ = endpoint.post_recv((), 0);
}

fn main() {}
