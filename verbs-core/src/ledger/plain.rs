//! The fast path from a record to a completion: a plain request that succeeded.

use std::ptr::NonNull;

use super::settle::Clerk;
use super::slot::{EXTRAS, Finder, RECEIVE, SHARED, Slot, WRITE};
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

/// Sets a buffer's length to what was received, if that fits.
///
/// # Safety
///
/// The header must be the caller's alone.
#[inline(always)]
unsafe fn fill(header: *mut Header, len: u32) -> Option<()> {
    // SAFETY: passed on from the caller.
    unsafe {
        if len > (*header).whole.len {
            unlikely();
            return None;
        }
        (*header).filled.len = len;
    }
    Some(())
}

#[inline(always)]
fn has_succeeded(record: &impl Record) -> Option<()> {
    if record.class() != Class::Succeeded {
        unlikely();
        return None;
    }
    Some(())
}

/// The operation of a plain request that is not a receive.
#[inline(always)]
fn outbound(id: u64) -> Operation {
    if id & WRITE != 0 { Operation::Write } else { Operation::Send }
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
            // Verbs tests a receive's status together with its opcode.
            if R::ALWAYS_HAS_ID && !Self::IN_ORDER {
                has_succeeded(record)?;
            }
            if id & RECEIVE != 0 {
                let key = wanted(owner, tag, true)?;
                let Some((len, peer)) = record.plain_message() else {
                    unlikely();
                    return None;
                };
                let connection = match peer {
                    _ if Self::IN_ORDER => owner,
                    Some(peer) => peer,
                    None if (*lane).routed => match record.connection() {
                        Some(connection) => connection,
                        None => self.routes.get(record.number()?)?.connection,
                    },
                    None => owner,
                };
                fill(header.as_ptr(), len)?;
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
            if R::ALWAYS_HAS_ID && Self::IN_ORDER {
                has_succeeded(record)?;
            }
            // Dropping an anchor is a call, which would cost the caller's whole loop its registers.
            if !Self::IN_ORDER && !Self::ADDRESSED && id & EXTRAS != 0 {
                unlikely();
                return None;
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
            } else {
                (*lane).retired.add_one();
                Slot::free(slot, id);
            }
            let operation = outbound(id);
            Some(then(key, Plain { header, tag, owner, connection }.complete(operation, record)))
        }
    }

    /// Settles a plain send or write that has a connection or an anchor. Anything else is left as it is.
    ///
    /// # Safety
    ///
    /// The record must be true.
    #[inline(always)]
    pub unsafe fn settle_anchored(&self, record: &R) -> Option<(Plain, Operation)> {
        has_succeeded(record)?;
        let id = record.id();
        if Self::IN_ORDER || Self::ADDRESSED || id & (EXTRAS | RECEIVE) != EXTRAS {
            return None;
        }
        // SAFETY: as in `settle_plain`.
        unsafe {
            let slot = self.finder.plain_slot(id)?;
            let (header, lane, tag) =
                (NonNull::new_unchecked((*slot).buffer), (*slot).lane, (*slot).tag);
            let (owner, (peer, first, second)) = ((*lane).owner, Slot::take_extras(slot));
            (*lane).retired.add_one();
            Slot::free(slot, id);
            drop((first, second));
            let connection = if peer == ConnectionId::NONE { owner } else { peer };
            Some((Plain { header, tag, owner, connection }, outbound(id)))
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
            fill(header, record.received_plainly()?)?;
            shared.retired.add_one();
            Slot::free(slot, id);
            (NonNull::new_unchecked(header), tag)
        };
        self.hungry.add(shared);
        let owner = connection;
        Some(Plain { header, tag, owner, connection: record.peer().unwrap_or(connection) })
    }
}
