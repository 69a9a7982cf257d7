//! The messages that cross the fabric.

use super::{Fields, Violation};

const BLOCKED: u32 = 1;

/// What precedes a frame's payload. Counts are totals, so frames may overtake each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The receiver's secret name for the connection.
    pub token: u64,
    /// How many frames were sent before this one.
    pub sequence: u64,
    /// How many credits the sender has given the receiver.
    pub granted: u64,
    /// How many credits the sender would like to have been given.
    pub wanted: u64,
    /// This frame took the last credit, and there is more to send.
    pub is_blocked: bool,
    /// The payload's length.
    pub len: u32,
}

impl Header {
    pub const LEN: usize = 40;

    #[inline]
    pub fn encode(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..8].copy_from_slice(&self.token.to_be_bytes());
        bytes[8..16].copy_from_slice(&self.sequence.to_be_bytes());
        bytes[16..24].copy_from_slice(&self.granted.to_be_bytes());
        bytes[24..32].copy_from_slice(&self.wanted.to_be_bytes());
        bytes[32..36].copy_from_slice(&(u32::from(self.is_blocked) * BLOCKED).to_be_bytes());
        bytes[36..].copy_from_slice(&self.len.to_be_bytes());
        bytes
    }

    /// Whose frame this is, even if the rest of it is malformed.
    #[inline]
    pub fn token_of(frame: &[u8]) -> Option<u64> {
        Fields(frame).u64().ok()
    }

    /// Reads the header of a whole frame.
    #[inline]
    pub fn decode(frame: &[u8]) -> Result<Self, Violation> {
        let mut fields = Fields(frame);
        let (token, sequence) = (fields.u64()?, fields.u64()?);
        let (granted, wanted) = (fields.u64()?, fields.u64()?);
        let (flags, len) = (fields.u32()?, fields.u32()?);
        if flags & !BLOCKED != 0 {
            Err(Violation("a frame with unknown flags"))
        } else if len as usize != fields.0.len() {
            Err(Violation("a frame whose stated length is not its length"))
        } else {
            Ok(Self { token, sequence, granted, wanted, is_blocked: flags == BLOCKED, len })
        }
    }
}
