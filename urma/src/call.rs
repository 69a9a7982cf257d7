//! liburma's return conventions, converted in one place.

use std::ptr::NonNull;

use rdma_sys_support::errno;

use crate::{Error, ErrorKind, Result, sys};

/// For calls that give 0, a positive `errno`, or `URMA_FAIL`.
#[inline]
pub(crate) fn status(call: &'static str, status: sys::urma_status_t) -> Result<()> {
    if status == sys::URMA_SUCCESS { Ok(()) } else { Err(failure(call, status)) }
}

/// The error for a status, or for the negated one that flushing gives.
#[cold]
pub(crate) fn failure(call: &'static str, status: sys::urma_status_t) -> Error {
    match status.saturating_abs() {
        // A bare -1 is a failure without a reason, not `EPERM`.
        code if code >= sys::URMA_FAIL || status == -1 => {
            Error::new(ErrorKind::Device, call, "the driver failed and gave no reason")
                .with_cure("liburma's log may have one")
        }
        code => Error::os(call, code),
    }
}

/// For calls that give null, and only sometimes set `errno`.
pub(crate) fn pointer<T>(call: &'static str, make: impl FnOnce() -> *mut T) -> Result<Raw<T>> {
    let (pointer, errno) = errno::capture(make);
    NonNull::new(pointer).map(Raw).ok_or_else(|| Error::os(call, errno))
}

/// A liburma handle. Its owner decides which calls may overlap.
#[derive(Debug)]
pub(crate) struct Raw<T>(NonNull<T>);

// SAFETY: no liburma handle is tied to a thread, and using the pointer is unsafe in itself.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Raw<T> {
    #[inline]
    pub fn get(self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Clone for Raw<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Raw<T> {}

/// Checks a setting against what the device allows.
pub(crate) fn within(
    call: &'static str,
    name: &str,
    value: u32,
    allowed: std::ops::RangeInclusive<u32>,
) -> Result<()> {
    if allowed.contains(&value) {
        return Ok(());
    }
    let (least, most) = allowed.into_inner();
    Err(Error::invalid(call, format!("{name} is {value}, and must be from {least} to {most}")))
}
