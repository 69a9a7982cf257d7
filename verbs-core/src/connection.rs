//! Names for connections that, unlike the numbers a device gives, are never reused.

use std::fmt;
use std::sync::Mutex;

use crate::util::lock;

/// Names a queue pair, jetty or peer for the life of the process.
///
/// A device may give a new queue the number of one just destroyed. No two get the same id.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ConnectionId(u64);

impl ConnectionId {
    /// On a completion that belongs to no known connection, such as a message from a stranger.
    pub const NONE: Self = Self(0);

    const GENERATION: u64 = 1 << 32;

    /// For a fabric that carries the id in a C record.
    #[doc(hidden)]
    #[inline]
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// The inverse of `to_bits`.
    #[doc(hidden)]
    #[inline]
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// Small, and unique among the connections that are open.
    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

impl fmt::Debug for ConnectionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnectionId({}.{})", self.index(), self.0 / Self::GENERATION)
    }
}

struct Ids {
    highest: u64,
    free: Vec<ConnectionId>,
}

static IDS: Mutex<Ids> = Mutex::new(Ids { highest: 0, free: Vec::new() });

/// Owns a [`ConnectionId`], and frees its index when dropped.
#[derive(Debug)]
pub struct Connection(ConnectionId);

impl Connection {
    /// Takes an id that was never used.
    pub fn fresh() -> Self {
        let mut ids = lock(&IDS);
        Self(ids.free.pop().unwrap_or_else(|| {
            ids.highest += 1;
            ConnectionId(ids.highest)
        }))
    }

    /// The id.
    #[inline]
    pub fn id(&self) -> ConnectionId {
        self.0
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // An index whose generations are used up is retired.
        if let Some(next) = self.0.0.checked_add(ConnectionId::GENERATION) {
            lock(&IDS).free.push(ConnectionId(next));
        }
    }
}
