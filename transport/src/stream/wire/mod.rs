//! The bytes of a stream's protocol, as `docs/wire-formats.md` describes them. Integers are big-endian.

mod control;
mod frame;
mod handshake;
#[cfg(test)]
mod tests;

pub(super) use control::Control;
pub(super) use frame::Header;
pub(super) use handshake::{Endpoint, Greeting, MAGIC, Message, Versions};

use crate::fields::Fields;
pub(super) use crate::fields::Violation;

/// The most credits that a sender may hold or ask for.
pub(super) const MAX_CREDITS: u64 = 1024;
