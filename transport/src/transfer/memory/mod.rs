//! Registered memory.

mod arena;
mod region;
mod registry;
mod store;

pub use arena::{Arena, Releasing};
pub use region::Region;
pub(super) use registry::Registry;
pub(super) use store::{Part, Store};
