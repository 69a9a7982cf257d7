//! The calling thread's `errno`.

use std::ffi::c_int;

/// Reads `errno`.
#[inline]
pub fn get() -> c_int {
    // SAFETY: the location is valid for as long as the thread runs, and private to it.
    unsafe { *libc::__errno_location() }
}

/// Writes `errno`.
#[inline]
pub fn set(value: c_int) {
    // SAFETY: the location is valid for as long as the thread runs, and private to it.
    unsafe { *libc::__errno_location() = value }
}

/// Runs `call` and gives the `errno` that it set, or 0.
///
/// Several C functions fail without setting `errno`, so a stale value is cleared first.
pub fn capture<T>(call: impl FnOnce() -> T) -> (T, c_int) {
    set(0);
    let result = call();
    (result, get())
}
