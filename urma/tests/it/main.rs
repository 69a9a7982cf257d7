//! The safe crate, tested as a user would use it.

mod compile_fail;
