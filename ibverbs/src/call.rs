//! libibverbs' return conventions, converted in one place.

use std::ffi::{c_char, c_int};

pub(crate) use verbs_core::provider::{Raw, within};

use crate::sys::{LoadError, errno};
use crate::{Error, Result};

/// What a C function gives: directly, or in a `Result` where a library may lack the function.
pub(crate) trait Returned {
    type Value;

    fn present(self) -> Result<Self::Value>;
}

impl Returned for c_int {
    type Value = Self;

    fn present(self) -> Result<Self> {
        Ok(self)
    }
}

impl<T> Returned for *mut T {
    type Value = Self;

    fn present(self) -> Result<Self> {
        Ok(self)
    }
}

impl<T> Returned for Result<T, LoadError> {
    type Value = T;

    fn present(self) -> Result<T> {
        Ok(self?)
    }
}

/// For calls that give 0, and on failure a positive `errno`, or -1 with `errno` set.
pub(crate) fn status<R>(call: &'static str, make: impl FnOnce() -> R) -> Result<()>
where
    R: Returned<Value = c_int>,
{
    let (returned, errno) = errno::capture(make);
    outcome(call, returned.present(), errno)
}

/// Out of line, since it would be most of each call's code.
#[inline(never)]
fn outcome(call: &'static str, code: Result<c_int>, errno: c_int) -> Result<()> {
    match code? {
        0 => Ok(()),
        -1 => Err(Error::os(call, errno)),
        code => Err(Error::os(call, code.saturating_abs())),
    }
}

/// For calls that give null and set `errno`.
pub(crate) fn pointer<T, R>(call: &'static str, make: impl FnOnce() -> R) -> Result<Raw<T>>
where
    R: Returned<Value = *mut T>,
{
    let (returned, errno) = errno::capture(make);
    Raw::new(returned.present()?).ok_or_else(|| Error::os(call, errno))
}

/// The text in a C array, which a driver need not have terminated.
pub(crate) fn text(array: &[c_char]) -> String {
    let bytes = array.iter().map(|byte| byte.to_ne_bytes()[0]).take_while(|&byte| byte != 0);
    String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
}
