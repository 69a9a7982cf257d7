//! Turning records into completions.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::contexts::RENEWAL;
use super::lane::{Counter, Lane, Ring};
use super::routes::Routes;
use super::shared::Hungry;
use super::slot::{Contents, Finder, GENERAL, NO_ID, RAW, RECEIVE, SHARED, Slot, operation_of};
use super::{Book, Class, Discipline, LentTally, Record, Signal};
use crate::completion::{Carried, Details, Outcome};
use crate::{Completion, ConnectionId, Operation, Payload};

/// The part of a poller that reads records.
pub(super) struct Clerk<R: Record> {
    pub finder: Finder,
    /// Completions that the user has not seen yet, oldest first.
    pub backlog: VecDeque<Completion<R::Details>>,
    pub routes: Routes,
    pub hungry: Hungry,
    /// The backlog, the agenda or a hungry queue may need the slow path.
    pub is_busy: bool,
    pub book: Arc<Book>,
}

impl<R: Record> Clerk<R> {
    pub const IN_ORDER: bool = <R::Discipline as Discipline>::IN_ORDER;
    pub const ADDRESSED: bool = <R::Discipline as Discipline>::ADDRESSED;

    /// Adds what the records prove to the backlog, then refills the shared queues that they drew on.
    ///
    /// # Safety
    ///
    /// The records must be true.
    #[inline(never)]
    pub unsafe fn settle_all(&mut self, records: &[R]) {
        for record in records {
            // SAFETY: passed on from the caller.
            unsafe { self.settle(record) };
        }
        self.hungry.refill();
    }

    /// Adds what one record proves to the backlog.
    ///
    /// # Safety
    ///
    /// The record must be true.
    #[inline(always)]
    pub unsafe fn settle(&mut self, record: &R) {
        let is_foreign = Self::ADDRESSED
            && self.book.table.contexts.as_ref().is_some_and(|it| !it.contains(record.id()));
        let foreign = is_foreign.then(|| record.as_foreign());
        let record = foreign.as_ref().unwrap_or(record);
        let succeeded = match record.class() {
            Class::Succeeded => true,
            Class::Failed => false,
            Class::Marker => {
                let route = self.routes.find(&self.book, record.number());
                return route.into_iter().for_each(|route| route.marker.raise());
            }
            Class::Unsolicited => return self.report(record, Operation::RemoteWrite, 0, true),
        };
        let id = record.id();
        if id & RAW != 0 {
            return self.report(record, Operation::Raw, id >> 1, succeeded);
        }
        // SAFETY: the book, or the route's attachment, keeps the table alive. A busy slot whose record
        // has come is the poller's, and its lane lives until the slot is free.
        let (held, owner, connection) = unsafe {
            if id & (SHARED | RECEIVE) == SHARED | RECEIVE {
                let Some(route) = self.routes.find(&self.book, record.number()) else { return };
                let Some(shared) = &route.shared else { return };
                let Some(slot) = shared.finder.busy_slot(id) else { return };
                self.hungry.add(shared);
                (vacate(slot, id, Some(&*shared.retired)), route.connection, route.connection)
            } else {
                let Some(slot) = self.finder.busy_slot(id) else { return };
                let lane = (*slot).lane;
                let (owner, routed) = ((*lane).owner, (*lane).routed);
                if !succeeded {
                    (*lane).failed.store(true, Ordering::Relaxed);
                }
                if id & GENERAL != 0 && (*slot).previous != NO_ID {
                    self.settle_unsignalled(slot);
                }
                let tally = if Self::ADDRESSED { LentTally::of(slot, id) } else { None };
                let may_repeat = Self::ADDRESSED
                    && !succeeded
                    && self.book.repeats_failures.load(Ordering::Relaxed);
                let last_id = if may_repeat { id.wrapping_add(RENEWAL) } else { id };
                let mut held =
                    vacate(slot, last_id, (!Self::IN_ORDER).then_some(&raw const (*lane).retired));
                if let Some(tally) = tally {
                    held.peer = tally.retire();
                }
                let connection =
                    if routed { self.connection_of(record) } else { held.connection(owner) };
                (held, owner, record.peer().unwrap_or(connection))
            }
        };
        let operation = operation_of(id);
        let outcome = if succeeded { Outcome::Success } else { Outcome::Failed };
        let received = if succeeded && id & RECEIVE != 0 { record.received() } else { 0 };
        let ends = Ends { owner, connection, outcome, received };
        self.backlog.push_back(ends.complete(held, operation, record.details(operation)));
    }

    /// Completes the unsignalled requests before the one in `later`, whose record proves them over.
    ///
    /// # Safety
    ///
    /// `later` must be a busy slot that is the poller's, and not plain.
    #[inline(never)]
    unsafe fn settle_unsignalled(&mut self, later: *mut Slot) {
        let start = self.backlog.len();
        // SAFETY: `later` keeps the lane alive. Only ordered queues link their requests, so the
        // device is done with the earlier ones, and they are the poller's too.
        unsafe {
            let lane = &*(*later).lane;
            let succeeded = R::REPORTS_EVERY_FAILURE || !lane.failed.load(Ordering::Relaxed);
            let outcome = if succeeded { Outcome::Success } else { Outcome::Unknown };
            let number = lane.number.load(Ordering::Relaxed);
            let mut id = (*later).previous;
            while let Some(slot) = self.finder.busy_slot(id) {
                let held = vacate(slot, id, (!Self::IN_ORDER).then_some(&raw const lane.retired));
                let operation = operation_of(std::mem::replace(&mut id, held.previous));
                let connection = held.connection(lane.owner);
                let ends = Ends { owner: lane.owner, connection, outcome, received: 0 };
                let details = Details::without_record(number, succeeded);
                self.backlog.push_back(ends.complete(held, operation, details));
            }
        }
        let end = self.backlog.len();
        (0..(end - start) / 2).for_each(|step| self.backlog.swap(start + step, end - 1 - step));
    }

    /// Completes, as cancelled, what a destroyed queue still had in flight.
    ///
    /// # Safety
    ///
    /// The queue must be of this ledger, and have been destroyed or reset.
    pub unsafe fn sweep(&mut self, ring: &Ring) {
        // SAFETY: the caller vouches for the device, and only this poller settles the ring.
        self.backlog.extend(unsafe { Abandoned::sweep(ring) }.into_completions());
    }

    fn connection_of(&mut self, record: &R) -> ConnectionId {
        if let Some(connection) = record.connection() {
            return connection;
        }
        let route = self.routes.find(&self.book, record.number());
        route.map_or(ConnectionId::NONE, |route| route.connection)
    }

    /// Passes on a record that has no slot.
    #[inline(never)]
    fn report(&mut self, record: &R, operation: Operation, tag: u64, succeeded: bool) {
        let connection = self.connection_of(record);
        self.backlog.push_back(Completion {
            payload: Carried::new(Payload::None),
            tag,
            owner: connection,
            connection,
            len: 0,
            operation,
            outcome: if succeeded { Outcome::Success } else { Outcome::Failed },
            details: record.details(operation),
        });
    }
}

/// What a destroyed queue still had in flight. Dropping it releases the memory.
#[derive(Default)]
pub struct Abandoned {
    lane: Option<Arc<Lane>>,
    requests: Vec<(u64, Contents)>,
}

impl Abandoned {
    /// # Safety
    ///
    /// As for [`Ring::sweep`].
    pub(super) unsafe fn sweep(ring: &Ring) -> Self {
        // SAFETY: passed on from the caller.
        Self { lane: Some(ring.lane.clone()), requests: unsafe { ring.sweep() } }
    }

    /// A cancelled completion for each request.
    pub fn into_completions<D: Details>(self) -> impl Iterator<Item = Completion<D>> {
        self.lane.map(|lane| (lane, self.requests)).into_iter().flat_map(|(lane, requests)| {
            let number = lane.number.load(Ordering::Relaxed);
            requests.into_iter().map(move |(id, held)| {
                let connection =
                    if lane.routed { ConnectionId::NONE } else { held.connection(lane.owner) };
                let ends =
                    Ends { owner: lane.owner, connection, outcome: Outcome::Closed, received: 0 };
                ends.complete(held, operation_of(id), Details::without_record(number, false))
            })
        })
    }

    /// The memory of each request.
    pub fn into_payloads(self) -> Vec<Payload> {
        self.requests.into_iter().map(|(_, held)| held.payload).collect()
    }
}

impl fmt::Debug for Abandoned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Abandoned").finish_non_exhaustive()
    }
}

/// Empties and frees a slot. `retired` is its queue's counter, which `InOrder` queues lack.
///
/// # Safety
///
/// As for [`Slot::take`], though `id` may have had [`RENEWAL`] added. `retired` must be valid until the
/// slot is free.
#[inline(always)]
unsafe fn vacate(slot: *mut Slot, id: u64, retired: Option<*const Counter>) -> Contents {
    // SAFETY: passed on from the caller.
    unsafe {
        let held = Slot::take(slot, id, retired.is_none());
        if let Some(retired) = retired {
            (*retired).add_one();
        }
        Slot::free(slot, id);
        held
    }
}

impl Contents {
    #[inline(always)]
    fn connection(&self, owner: ConnectionId) -> ConnectionId {
        if self.peer == ConnectionId::NONE { owner } else { self.peer }
    }
}

/// How a request ended.
struct Ends {
    owner: ConnectionId,
    connection: ConnectionId,
    outcome: Outcome,
    received: u32,
}

impl Ends {
    #[inline(always)]
    fn complete<D>(self, held: Contents, operation: Operation, details: D) -> Completion<D> {
        let Self { owner, connection, mut outcome, received } = self;
        let Contents { mut payload, tag, keep, mut len, .. } = held;
        if operation == Operation::Receive {
            len = received;
        }
        if outcome != Outcome::Success {
            len = 0;
        }
        if operation.writes_locally() && payload.fill(len as usize) > 0 {
            payload.fill(0);
            (outcome, len) = (Outcome::Overlong, 0);
        }
        if outcome == Outcome::Success
            && matches!(operation, Operation::Bind | Operation::Invalidate)
        {
            keep.iter()
                .flatten()
                .filter_map(|anchor| anchor.downcast_ref())
                .for_each(Signal::raise);
        }
        let payload = Carried::new(payload);
        Completion { payload, tag, owner, connection, len, operation, outcome, details }
    }
}
