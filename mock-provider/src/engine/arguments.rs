//! Argument checks and conversions that the faces share.

use std::ffi::c_char;

use super::{Object, Result, State};

/// `EINVAL` unless the arguments are valid.
#[inline]
pub(crate) fn require(valid: bool) -> Result<()> {
    if valid { Ok(()) } else { Err(libc::EINVAL) }
}

/// Checks that a device can make one more object of a type.
pub(crate) fn room_for<T: Object>(state: &State, device: usize, limit: u32) -> Result<()> {
    state.usable(device)?;
    if state.population::<T>(device) < limit { Ok(()) } else { Err(libc::ENOMEM) }
}

/// An argument that the real library dereferences without a check.
///
/// # Safety
///
/// `pointer` must be null or valid.
#[inline]
pub(crate) unsafe fn argument<'a, T>(state: &mut State, pointer: *mut T) -> Result<&'a mut T> {
    // SAFETY: the caller vouches for the pointer.
    unsafe { pointer.as_mut() }.ok_or_else(|| state.crash("an argument is null"))
}

/// Writes as much of `text` as fits into a zeroed C string.
pub(crate) fn fill_text<const N: usize>(field: &mut [c_char; N], text: &str) {
    field[..N - 1].iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte as c_char);
}
