//! The output of `cargo xtask bindgen`.

#![allow(missing_docs, missing_debug_implementations, unsafe_op_in_unsafe_fn)]
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]
#![allow(clippy::all, clippy::undocumented_unsafe_blocks)]

#[cfg(all(test, feature = "verify-headers"))]
pub(crate) mod constants;
pub(crate) mod layouts;
pub(crate) mod types;
