//! Counting a peer's requests without a read-modify-write.

use std::ptr::{NonNull, with_exposed_provenance};
use std::sync::atomic::{AtomicU64, Ordering};

use super::slot::{GENERAL, RECEIVE, Slot};
use crate::ConnectionId;

/// The plain sends and writes to one peer on one [`Addressed`](super::Addressed) queue.
///
/// It does the work of an [`Anchor`](super::Anchor) for less: the poster and the poller each have a count
/// of their own. In return its owner must ask when the peer [is idle](Self::is_idle).
#[derive(Debug)]
pub struct Tally {
    posted: AtomicU64,
    retired: AtomicU64,
    connection: ConnectionId,
}

/// A [`Tally`] that outlives the requests which name it.
#[derive(Clone, Copy, Debug)]
pub struct LentTally(NonNull<Tally>);

// SAFETY: it stands for a shared reference, and a tally is `Sync`.
unsafe impl Send for LentTally {}
// SAFETY: as for `Send`.
unsafe impl Sync for LentTally {}

impl Tally {
    /// `connection` is that of its requests' completions.
    pub fn new(connection: ConnectionId) -> Self {
        Self { posted: AtomicU64::new(0), retired: AtomicU64::new(0), connection }
    }

    /// Lets a request name it.
    ///
    /// # Safety
    ///
    /// Only one queue's requests may. It must stay in place until no more can be staged and it is idle,
    /// or until that queue and its poller have been dropped.
    #[inline(always)]
    pub unsafe fn lend(&self) -> LentTally {
        LentTally(self.into())
    }

    /// Whether every request has been polled or withdrawn. Ask once no more can be staged.
    pub fn is_idle(&self) -> bool {
        self.retired.load(Ordering::Acquire) == self.posted.load(Ordering::Acquire)
    }
}

/// Only one thread at a time changes `count`. The store may be its last use of the tally.
///
/// # Safety
///
/// `count` must be valid until then.
#[inline(always)]
unsafe fn add(count: *const AtomicU64, change: i64) {
    // SAFETY: passed on from the caller.
    unsafe {
        let sum = (*count).load(Ordering::Relaxed).wrapping_add_signed(change);
        (*count).store(sum, Ordering::Release);
    }
}

impl LentTally {
    /// Counts a request, and notes the tally in its slot.
    ///
    /// # Safety
    ///
    /// The slot must be free and the caller's, and about to hold a plain send or write.
    #[inline(always)]
    pub(super) unsafe fn post(self, slot: *mut Slot) {
        // SAFETY: passed on from the caller, and the lender vouches for the tally.
        unsafe {
            (*slot).previous = self.0.as_ptr().expose_provenance() as u64;
            add(&raw const (*self.0.as_ptr()).posted, 1);
        }
    }

    /// The tally of request `id`, if it is a plain send or write.
    ///
    /// # Safety
    ///
    /// The slot must be of an `Addressed` ledger, hold that request, and be the caller's alone.
    #[inline(always)]
    pub(super) unsafe fn of(slot: *mut Slot, id: u64) -> Option<Self> {
        // SAFETY: passed on from the caller.
        (id & (GENERAL | RECEIVE) == 0).then(|| unsafe { Self::of_plain(slot) })
    }

    /// # Safety
    ///
    /// As for [`of`](Self::of), and the request must be a plain send or write.
    #[inline(always)]
    pub(super) unsafe fn of_plain(slot: *mut Slot) -> Self {
        // SAFETY: no such request is staged without `post`.
        unsafe {
            let tally = with_exposed_provenance::<Tally>((*slot).previous as usize);
            Self(NonNull::new_unchecked(tally.cast_mut()))
        }
    }

    /// Counts a request as polled, and gives its connection.
    ///
    /// # Safety
    ///
    /// The caller must be the one who settles the queue, and end each request once.
    #[inline(always)]
    pub(super) unsafe fn retire(self) -> ConnectionId {
        // SAFETY: the tally is not idle before the addition.
        unsafe {
            let connection = (*self.0.as_ptr()).connection;
            add(&raw const (*self.0.as_ptr()).retired, 1);
            connection
        }
    }

    /// Undoes [`post`](Self::post).
    ///
    /// # Safety
    ///
    /// The caller must be the queue's poster, and end each request once.
    pub(super) unsafe fn withdraw(self) {
        // SAFETY: as in `retire`.
        unsafe { add(&raw const (*self.0.as_ptr()).posted, -1) }
    }
}
