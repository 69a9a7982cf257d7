//! The bytes of a stream's protocol, as `docs/wire-formats.md` describes them. Integers are big-endian.

mod control;
#[cfg(test)]
mod documented;
mod frame;
mod handshake;
#[cfg(test)]
mod tests;

use std::{fmt, io};

pub(super) use control::Control;
pub(super) use frame::Header;
pub(super) use handshake::{Endpoint, Greeting, MAGIC, Message, Versions};

/// The most credits that a sender may hold or ask for.
pub(super) const MAX_CREDITS: u64 = 1024;

/// What a peer did that the protocol forbids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Violation(pub &'static str);

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the peer sent {}", self.0)
    }
}

impl From<Violation> for io::Error {
    fn from(violation: Violation) -> Self {
        Self::new(io::ErrorKind::InvalidData, violation.to_string())
    }
}

/// Takes fields off the front of a message.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    const TRUNCATED: Violation = Violation("a truncated message");

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], Violation> {
        let (array, rest) = self.0.split_first_chunk().ok_or(Self::TRUNCATED)?;
        self.0 = rest;
        Ok(*array)
    }

    fn u8(&mut self) -> Result<u8, Violation> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    fn u32(&mut self) -> Result<u32, Violation> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    fn u64(&mut self) -> Result<u64, Violation> {
        self.array().map(u64::from_be_bytes)
    }

    /// A 16-bit length, and that many bytes.
    fn blob(&mut self) -> Result<&'a [u8], Violation> {
        let len = usize::from(self.array().map(u16::from_be_bytes)?);
        self.0.split_off(..len).ok_or(Self::TRUNCATED)
    }
}
