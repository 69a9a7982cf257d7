//! The fast path from a record to a completion: a plain request that succeeded.

use std::ptr::NonNull;

use super::settle::Clerk;
use super::slot::{Finder, RECEIVE, SHARED, Slot, WRITE};
use super::{Class, LentTally, Record};
use crate::buffer::Header;
use crate::completion::{Carried, Outcome};
use crate::util::unlikely;
use crate::{Buffer, Completion, ConnectionId, Operation, Payload};

/// What a plain request's slot held, now that it is free. It owns the buffer.
pub(super) struct Plain {
    header: NonNull<Header>,
    tag: u64,
    owner: ConnectionId,
    connection: ConnectionId,
}

impl Plain {
    #[inline(always)]
    pub fn complete<R: Record>(self, operation: Operation, record: &R) -> Completion<R::Details> {
        let Self { header, tag, owner, connection } = self;
        // SAFETY: the slot gave its buffer up to this value alone.
        let buffer = unsafe { Buffer::from_raw(header) };
        let (len, details) = (buffer.len() as u32, record.details(operation));
        let (payload, outcome) = (Carried::new(Payload::Buffer(buffer)), Outcome::Success);
        Completion { payload, tag, owner, connection, len, operation, outcome, details }
    }
}

/// Sets a buffer's length to what `record` received, if that went as usual.
///
/// # Safety
///
/// The header must be the caller's alone, if the record is a success.
#[inline(always)]
unsafe fn fill(header: *mut Header, record: &impl Record) -> Option<u32> {
    // SAFETY: passed on from the caller.
    unsafe {
        match record.received_plainly() {
            Some(len) if len <= (*header).whole.len => {
                (*header).filled.len = len;
                Some(len)
            }
            _ => {
                unlikely();
                None
            }
        }
    }
}

#[inline(always)]
fn has_succeeded(record: &impl Record) -> Option<()> {
    if record.class() != Class::Succeeded {
        unlikely();
        return None;
    }
    Some(())
}

impl<R: Record> Clerk<R> {
    /// The owner of a plain request. It settles nothing.
    ///
    /// # Safety
    ///
    /// As for `settle_plain`.
    #[inline(always)]
    pub unsafe fn peek_plain(finder: Finder, record: &R) -> Option<ConnectionId> {
        if !R::ALWAYS_HAS_ID {
            has_succeeded(record)?;
        }
        // SAFETY: as in `settle_plain`.
        unsafe {
            let slot = finder.plain_slot(record.id())?;
            Some((*(*slot).lane).owner)
        }
    }

    /// Settles a plain request of one of this ledger's queues. Anything else is left as it is.
    ///
    /// `wanted` sees its owner, its tag and whether it is a receive, and may decline it. `then` is called
    /// where the operation is known, so that its own tests of that fold away.
    ///
    /// # Safety
    ///
    /// `finder` must be `self.finder`, and the record must be true.
    #[inline(always)]
    pub unsafe fn settle_plain<K, T>(
        &self,
        finder: Finder,
        record: &R,
        wanted: impl FnOnce(ConnectionId, u64, bool) -> Option<K>,
        then: impl FnOnce(K, Completion<R::Details>) -> T,
    ) -> Option<T> {
        if !R::ALWAYS_HAS_ID {
            has_succeeded(record)?;
        }
        let id = record.id();
        // SAFETY: the book keeps the table alive. A busy slot whose record has come is the poller's,
        // with its buffer, and its lane lives until the slot is free.
        unsafe {
            let slot = finder.plain_slot(id)?;
            let (header, lane, tag) = ((*slot).buffer, (*slot).lane, (*slot).tag);
            let owner = (*lane).owner;
            let header = NonNull::new_unchecked(header);
            if id & RECEIVE != 0 {
                let key = wanted(owner, tag, true)?;
                let connection = match Self::IN_ORDER {
                    true => owner,
                    false if record.peer().is_some() => record.peer()?,
                    false if (*lane).routed => match record.connection() {
                        Some(connection) => connection,
                        None => self.routes.get(record.number()?)?.connection,
                    },
                    false => owner,
                };
                let len = fill(header.as_ptr(), record)?;
                if !Self::IN_ORDER {
                    (*lane).retired.add_one();
                }
                // A plain receive has no extras.
                Slot::free(slot, id);
                let plain = Plain { header, tag, owner, connection };
                // The length is in a register, and the release store would have it read again.
                return Some(then(
                    key,
                    Completion { len, ..plain.complete(Operation::Receive, record) },
                ));
            }
            if R::ALWAYS_HAS_ID {
                has_succeeded(record)?;
            }
            let key = wanted(owner, tag, false)?;
            // Only receives are routed.
            let mut connection = owner;
            if Self::IN_ORDER {
                Slot::free(slot, id);
            } else if Self::ADDRESSED {
                connection = LentTally::of_plain(slot).retire();
                (*lane).retired.add_one();
                Slot::free(slot, id);
            } else if !Slot::has_extras(slot) {
                (*lane).retired.add_one();
                Slot::free(slot, id);
            } else {
                let (peer, first, second) = Slot::take_extras(slot);
                if peer != ConnectionId::NONE {
                    connection = peer;
                }
                (*lane).retired.add_one();
                Slot::free(slot, id);
                drop(first);
                drop(second);
            }
            let operation = if id & WRITE != 0 { Operation::Write } else { Operation::Send };
            Some(then(key, Plain { header, tag, owner, connection }.complete(operation, record)))
        }
    }

    /// Settles a plain receive of a shared receive queue. Anything else is left as it is.
    ///
    /// # Safety
    ///
    /// The record must be true.
    #[inline(always)]
    pub unsafe fn settle_shared(&mut self, record: &R) -> Option<Plain> {
        has_succeeded(record)?;
        let id = record.id();
        if id & (SHARED | RECEIVE) != SHARED | RECEIVE {
            return None;
        }
        let route = self.routes.get(record.number()?)?;
        let (shared, connection) = (route.shared.as_ref()?, route.connection);
        // SAFETY: the attachment keeps the table alive. A busy slot whose record has come is the
        // poller's, with its buffer.
        let (header, tag) = unsafe {
            let slot = shared.finder.plain_slot(id)?;
            let (header, tag) = ((*slot).buffer, (*slot).tag);
            fill(header, record)?;
            shared.retired.add_one();
            Slot::free(slot, id);
            (NonNull::new_unchecked(header), tag)
        };
        self.hungry.add(shared);
        let owner = connection;
        Some(Plain { header, tag, owner, connection: record.peer().unwrap_or(connection) })
    }
}
