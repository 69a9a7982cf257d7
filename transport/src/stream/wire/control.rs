//! What the TCP socket carries once a stream is on RDMA: all that must not wait for a credit.

use super::Violation;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// As a frame's `granted`.
    Grant(u64),
    /// As a frame's `wanted`.
    Want(u64),
    /// The sender gives this many credits back unused.
    Release(u64),
    /// Asks for a `Pong`. Both say how many frames have been sent, which exposes a lost one.
    Ping(u64),
    Pong(u64),
    /// The sender's bytes end after this many.
    Finish(u64),
    /// As `Finish`, and the sender will neither read nor send frames any more.
    Close(u64),
}

impl Control {
    pub const LEN: usize = 9;

    pub fn encode(self) -> [u8; Self::LEN] {
        let (kind, value) = match self {
            Self::Grant(value) => (16, value),
            Self::Want(value) => (17, value),
            Self::Release(value) => (18, value),
            Self::Ping(value) => (19, value),
            Self::Pong(value) => (20, value),
            Self::Finish(value) => (21, value),
            Self::Close(value) => (22, value),
        };
        let mut bytes = [kind; Self::LEN];
        bytes[1..].copy_from_slice(&value.to_be_bytes());
        bytes
    }

    pub fn decode(bytes: [u8; Self::LEN]) -> Result<Self, Violation> {
        let [kind, value @ ..] = bytes;
        let kind = match kind {
            16 => Self::Grant,
            17 => Self::Want,
            18 => Self::Release,
            19 => Self::Ping,
            20 => Self::Pong,
            21 => Self::Finish,
            22 => Self::Close,
            _ => return Err(Violation("an unknown control message")),
        };
        Ok(kind(u64::from_be_bytes(value)))
    }
}
