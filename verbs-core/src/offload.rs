//! Keeping slow calls off an async runtime's workers, even in `Drop`.

#[cfg(feature = "tokio")]
pub use crate::tokio::blocking::{is_on_runtime, off_runtime};

/// Whether this thread runs async tasks, and so must not block.
#[cfg(not(feature = "tokio"))]
#[inline]
pub fn is_on_runtime() -> bool {
    false
}

/// Runs `job` now: there is no runtime to spare.
#[cfg(not(feature = "tokio"))]
#[inline]
pub fn off_runtime(job: impl FnOnce() + Send + 'static) {
    job();
}
