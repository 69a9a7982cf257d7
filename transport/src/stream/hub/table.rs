//! From a token to its connection, by one index.

use std::sync::Arc;

use verbs_core::ConnectionId;

use crate::stream::connection::Connection;

/// A token is an index below this many bits, and random above them.
const INDEX_BITS: u32 = 16;
/// A send's tag keeps this many bits of the token, and a note of the connection's above them.
const TAG_BITS: u32 = 48;

pub fn tag(token: u64, note: u16) -> u64 {
    token & ((1 << TAG_BITS) - 1) | u64::from(note) << TAG_BITS
}

#[derive(Default)]
pub(super) struct Table {
    slots: Vec<Option<Entry>>,
    vacant: Vec<u16>,
}

struct Entry {
    connection: Arc<Connection>,
    queue: Option<ConnectionId>,
}

impl Table {
    pub fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    pub fn insert(&mut self, random: u64, make: impl FnOnce(u64) -> Connection) -> Arc<Connection> {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            (self.slots.len() - 1) as u16
        });
        let connection = Arc::new(make(random << INDEX_BITS | u64::from(index)));
        self.slots[usize::from(index)] =
            Some(Entry { connection: connection.clone(), queue: None });
        connection
    }

    /// Says which queue is this connection's alone.
    pub fn set_queue(&mut self, token: u64, queue: Option<ConnectionId>) {
        if let Some(entry) = &mut self.slots[usize::from(token as u16)] {
            entry.queue = queue;
        }
    }

    pub fn remove(&mut self, token: u64) {
        self.slots[usize::from(token as u16)] = None;
        self.vacant.push(token as u16);
    }

    #[inline]
    fn at(&self, token: u64) -> Option<&Connection> {
        Some(&self.slots.get(usize::from(token as u16))?.as_ref()?.connection)
    }

    #[inline]
    pub fn by_token(&self, token: u64) -> Option<&Connection> {
        self.at(token).filter(|connection| connection.token == token)
    }

    /// The connection that posted a send, and its note.
    #[inline]
    pub fn by_tag(&self, sent: u64) -> Option<(&Connection, u16)> {
        let note = (sent >> TAG_BITS) as u16;
        Some((self.at(sent).filter(|connection| tag(connection.token, note) == sent)?, note))
    }

    /// This searches, so it is for failures.
    pub fn by_queue(&self, queue: ConnectionId) -> Option<&Connection> {
        let entry = self.slots.iter().flatten().find(|entry| entry.queue == Some(queue))?;
        Some(&entry.connection)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Connection> {
        self.slots.iter().flatten().map(|entry| &*entry.connection)
    }
}
