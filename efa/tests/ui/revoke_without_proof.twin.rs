use efa::{CompletionQueue, Endpoint, ExposedMemory};

pub fn case(endpoint: Endpoint, cq: &mut CompletionQueue, memory: ExposedMemory) {
    let _ = endpoint.close([cq]);
    let _ = memory.revoke();
}
