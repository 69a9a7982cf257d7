//! What peers exchange, and the C records that are rebuilt from it.
//!
//! liburma's own blobs are never sent or imported as they are: import takes no length, trusts the one
//! embedded, and follows a pointer if `has_drv_ext` is set. Only checked fields reach C.

mod extension;
mod jetty;
mod region;

pub(crate) use extension::Blob;
pub use jetty::{JettyDescriptor, TargetKind};
pub use region::RegionDescriptor;
