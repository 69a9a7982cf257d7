//! Plumbing shared by `safe-ibverbs-sys`, `urma-sys` and `efa-sys`. Use those crates, not this one.

pub mod errno;
mod load;
mod racy;
mod table;

pub use load::{LoadError, Origin, SharedObject};
pub use racy::racy_copy;
