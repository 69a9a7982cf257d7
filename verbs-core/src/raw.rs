//! A C library's handle.

use std::ptr::NonNull;

/// A non-null handle of a library whose objects are tied to no thread.
pub struct Raw<T>(NonNull<T>);

// SAFETY: it is only an address, and each use of it is unsafe in itself.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Raw<T> {
    /// `None` for a null pointer.
    pub fn new(pointer: *mut T) -> Option<Self> {
        NonNull::new(pointer).map(Self)
    }

    /// The pointer.
    #[inline(always)]
    pub fn get(self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> std::fmt::Debug for Raw<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl<T> Clone for Raw<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Raw<T> {}
