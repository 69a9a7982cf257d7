//! liburma's return conventions, converted in one place.

use rdma_sys_support::errno;
pub(crate) use verbs_core::provider::{Raw, within};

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
    Raw::new(pointer).ok_or_else(|| Error::os(call, errno))
}
