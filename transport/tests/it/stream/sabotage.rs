//! The system's libraries, with a send that can be made to fail.

#[allow(dead_code)]
#[path = "../../../../examples/selftest/sabotage.rs"]
mod wrappers;

use wrappers::SUBJECT;

/// Fails the second frame with a payload that this thread posts from now on.
pub fn fail_second_send() {
    wrappers::fail_send(2);
}

pub fn verbs() -> ibverbs::Library {
    wrappers::verbs::<SUBJECT>(&ibverbs::Library::load().unwrap()).unwrap()
}

pub fn libfabric() -> efa::Library {
    wrappers::libfabric::<SUBJECT>(&efa::Library::load().unwrap()).unwrap()
}
