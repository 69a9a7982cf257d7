//! Deleting a queue without harming its neighbours.
//!
//! Deletion purges the queue's unread records from its JFCs, and finds them by number alone. Jetties
//! and receive queues are numbered apart, so deleting receive queue 7 would discard jetty 7's records.
//! A queue that expects records therefore claims its number, and deletions wait for such claims. So
//! that this seldom keeps buffers waiting, a new receive queue avoids numbers that are claimed.

use std::collections::HashMap;
use std::sync::Arc;

use super::CompletionQueueHandle;
use super::jfc::Desk;
use crate::call::status;
use crate::{Result, sys};

#[derive(Default)]
pub(crate) struct Claims(HashMap<u32, Claimed>);

#[derive(Default)]
struct Claimed {
    holders: usize,
    deletions: Vec<Box<dyn FnOnce() + Send>>,
}

/// Protects the records of one number in one JFC. Holding one must never depend on a deletion.
pub(crate) struct Claim {
    queue: CompletionQueueHandle,
    number: u32,
}

impl Claim {
    pub fn new(queue: &CompletionQueueHandle, number: u32) -> Self {
        queue.0.gate.enter().claims.0.entry(number).or_default().holders += 1;
        Self { queue: queue.clone(), number }
    }
}

pub(crate) fn is_claimed(queue: &CompletionQueueHandle, number: u32) -> bool {
    queue.0.gate.enter().claims.0.contains_key(&number)
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut desk = self.queue.0.gate.enter();
        let Some(claimed) = desk.claims.0.get_mut(&self.number) else { return };
        claimed.holders -= 1;
        if claimed.holders == 0 {
            let released = desk.claims.0.remove(&self.number).unwrap_or_default();
            drop(desk);
            released.deletions.into_iter().for_each(|delete| delete());
        }
    }
}

/// A queue that nothing uses any more.
pub(crate) trait Doomed: Send + Sized + 'static {
    fn number(&self) -> u32;

    /// The JFCs that deleting it purges, which may be one and the same.
    fn completion_queues(&self) -> [&CompletionQueueHandle; 2];

    /// Makes the C call, and gives its name and status. `desk` is the second JFC's.
    ///
    /// # Safety
    ///
    /// Both gates must be held, and an earlier call must have given `URMA_EAGAIN`.
    unsafe fn delete(&self, desk: &mut Desk) -> (&'static str, sys::urma_status_t);

    /// Releases what the queue held if it was deleted, and leaks it otherwise.
    ///
    /// # Safety
    ///
    /// `deleted` must be the outcome of `delete`.
    unsafe fn release(self, deleted: Result<()>) -> Result<()>;
}

/// Deletes a queue now, or succeeds and deletes it once its number is unclaimed.
pub(crate) fn delete_when_harmless(doomed: impl Doomed) -> Result<()> {
    /// Bonding refuses, and changes nothing, while one of its own threads uses the queue.
    const ATTEMPTS: usize = 100;

    let [first, second] = doomed.completion_queues().map(Clone::clone);
    // Gates are entered in the order of their addresses.
    let enter_first = || first.0.gate.enter();
    let mut other = (Arc::as_ptr(&first.0) < Arc::as_ptr(&second.0)).then(enter_first);
    let mut desk = second.0.gate.enter();
    if Arc::as_ptr(&first.0) > Arc::as_ptr(&second.0) {
        other = Some(enter_first());
    }
    let number = doomed.number();
    let claimed = other.as_mut().and_then(|other| other.claims.0.get_mut(&number));
    if let Some(claimed) = claimed.or(desk.claims.0.get_mut(&number)) {
        claimed.deletions.push(Box::new(move || drop(delete_when_harmless(doomed))));
        return Ok(());
    }
    let set_deleting = |is| [&first, &second].map(|queue| queue.0.gate.set_deleting(is));
    set_deleting(true);
    let mut attempts = 1..ATTEMPTS;
    let (call, code) = loop {
        // SAFETY: both gates are held, and only `URMA_EAGAIN` leads here again.
        let (call, code) = unsafe { doomed.delete(&mut desk) };
        if code != sys::URMA_EAGAIN || attempts.next().is_none() {
            break (call, code);
        }
        std::thread::yield_now();
    };
    set_deleting(false);
    drop((desk, other));
    // SAFETY: this is the outcome of `delete`.
    unsafe { doomed.release(status(call, code)) }
}
