//! The safe crate on the mock, tested as a user would use it.

mod compile_fail;
mod messages;
mod one_sided;
mod support;
