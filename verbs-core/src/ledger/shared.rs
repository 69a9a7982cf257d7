//! Receive queues whose records reach several completion queues.
//!
//! Such a queue has a table of its own, which a poller finds through the record's route. A receive
//! queue with one completion queue needs none of this: it is an ordinary, routed queue.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use super::lane::{Counter, Lane};
use super::slot::{Finder, SHARED};
use super::{AnyOrder, Book, QueueConfig, Room, WorkQueue};
use crate::util::lock;
use crate::{Error, Result};

/// A fabric's shared receive queue, kept alive while a poller may meet its records.
pub trait SharedQueue: Send + Sync + 'static {
    /// Its slots, the same on every call.
    fn slots(&self) -> &SharedSlots;

    /// Called by a poller that has taken some of its receives. Gives `false` to be called again soon.
    fn refill(&self) -> bool;

    /// Whether [`refill`](Self::refill) ever does anything, the same on every call.
    fn refills(&self) -> bool {
        true
    }
}

/// The pollers' side of a shared receive queue.
pub struct SharedSlots {
    book: Arc<Book>,
    lane: Arc<Lane>,
}

impl SharedSlots {
    /// Makes both sides of a shared receive queue.
    pub fn new(config: QueueConfig) -> Result<(Self, WorkQueue<AnyOrder>)> {
        let book = Book::new::<AnyOrder>(config.depth, false)?;
        let config = QueueConfig { ordered: false, routed: true, ..config };
        let queue = WorkQueue::new(Room { book: book.clone(), entries: 0 }, config, SHARED);
        let ring =
            queue.ring().ok_or_else(|| Error::invalid("create", "the queue has no slots"))?;
        Ok((Self { book, lane: ring.lane.clone() }, queue))
    }
}

impl fmt::Debug for SharedSlots {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedSlots").field("depth", &self.book.capacity).finish_non_exhaustive()
    }
}

/// One completion queue's use of a shared receive queue, all of whose receives may complete there.
pub(super) struct Attachment {
    pub queue: Arc<dyn SharedQueue>,
    pub finder: Finder,
    pub retired: Arc<Counter>,
    /// It refills, and is not yet among the poller's hungry queues. Only the poller uses it.
    pub is_fed: AtomicBool,
    /// Keeps `finder` valid, whatever `queue` answers later.
    _table: Arc<Book>,
    _room: Room,
}

impl Attachment {
    pub fn find_or_make(book: &Arc<Book>, queue: &Arc<dyn SharedQueue>) -> Result<Arc<Self>> {
        let (slots, refills) = (queue.slots(), queue.refills());
        let key = Arc::as_ptr(&slots.book).addr();
        let mut desk = lock(&book.desk);
        desk.attachments.retain(|(_, attachment)| attachment.strong_count() > 0);
        let mut known = desk.attachments.iter().filter(|(known, _)| *known == key);
        if let Some(attachment) = known.find_map(|(_, attachment)| attachment.upgrade()) {
            return Ok(attachment);
        }
        let room = book.reserve(&mut desk, slots.book.capacity)?;
        let attachment = Arc::new(Self {
            queue: queue.clone(),
            finder: slots.book.table.finder(),
            retired: slots.lane.retired.claim(),
            is_fed: AtomicBool::new(refills),
            _table: slots.book.clone(),
            _room: room,
        });
        desk.attachments.push((key, Arc::downgrade(&attachment)));
        Ok(attachment)
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.retired.release();
    }
}

/// The shared receive queues that have lost receives to one poller since they were last full.
#[derive(Default)]
pub(super) struct Hungry(Vec<Weak<Attachment>>);

impl Hungry {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Notes that a receive was taken from `shared`.
    #[inline(always)]
    pub fn add(&mut self, shared: &Arc<Attachment>) {
        if shared.is_fed.load(Ordering::Relaxed) {
            self.push(shared);
        }
    }

    #[cold]
    fn push(&mut self, shared: &Arc<Attachment>) {
        shared.is_fed.store(false, Ordering::Relaxed);
        self.0.push(Arc::downgrade(shared));
    }

    pub fn refill(&mut self) {
        self.0.retain(|shared| {
            shared.upgrade().is_some_and(|shared| {
                let is_full = shared.queue.refill();
                shared.is_fed.store(is_full, Ordering::Relaxed);
                !is_full
            })
        });
    }
}
