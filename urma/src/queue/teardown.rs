//! The drain protocol.
//!
//! | Step | Who | Why |
//! |---|---|---|
//! | Move the queue to the error state | the owner | The device finishes what it has fetched, then sends a marker |
//! | Flush | the send side's poller, after the marker | Flushing gives nothing before; it proves the unfetched requests free |
//! | Unbind and delete | the receive side's poller, once it has caught up | Deletion purges unread messages, whose buffers may be a shared queue's |
//!
//! A deletion is slow only while the device flushes, and the marker says that it has finished.
//! A successful deletion is proof by itself, so a step that fails or times out only makes it slower.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use verbs_core::provider::{self, AnyOrder, BATCH, Backoff, Deadline, Until, WorkQueue, leak};

use super::{Endpoint, Handle, Listing};
use crate::call::status;
use crate::completion::{Doomed, Record, delete_when_harmless};
use crate::send::Sender;
use crate::{Completion, CompletionQueue, CompletionQueueHandle, Error, ErrorKind, Result, sys};

/// How a teardown ended, for `close`.
pub(super) type Report = OnceLock<Result<()>>;

struct Teardown {
    requests: Option<WorkQueue<AnyOrder>>,
    endpoint: Box<Endpoint>,
    /// It was moved to the error state, so no message comes after those that are read before `finish`.
    has_failed: bool,
}

impl Endpoint {
    /// Starts the protocol, and leaves the rest to the pollers. Without them it all happens now.
    pub fn tear_down(self: Box<Self>, requests: WorkQueue<AnyOrder>) {
        let until = match self.routes.first() {
            Some(route) if self.fail() == sys::URMA_SUCCESS => {
                Until::Signalled(route.marker().clone(), Deadline::after(Some(self.drain_timeout)))
            }
            _ => Until::Drained,
        };
        let [sends, receives] = self.queues().map(|queue| queue.0.ledger.clone());
        let has_failed = matches!(until, Until::Signalled(..));
        let teardown = Teardown { requests: Some(requests), endpoint: self, has_failed };
        sends.defer(until, move || {
            teardown.flush();
            receives.defer(Until::Drained, move || teardown.finish());
        });
    }

    fn fail(&self) -> sys::urma_status_t {
        let (library, state) = (self.library(), sys::URMA_JETTY_STATE_ERROR);
        // SAFETY: the handle is live, and this change of state touches nothing that polling does.
        unsafe {
            match self.handle {
                Handle::Jetty(raw) => {
                    let mask = sys::JETTY_STATE.0;
                    let mut attr = sys::urma_jetty_attr_t { mask, rx_threshold: 0, state };
                    library.urma_modify_jetty(raw.get(), &mut attr)
                }
                Handle::Jfs(raw) => {
                    let mut attr = sys::urma_jfs_attr_t { mask: sys::JFS_STATE.0, state };
                    library.urma_modify_jfs(raw.get(), &mut attr)
                }
            }
        }
    }
}

impl Teardown {
    /// Hands the poller a record for each request that the device never fetched.
    fn flush(&self) {
        let (library, handle) = (self.endpoint.library(), self.endpoint.handle);
        let depth = self.requests.as_ref().map_or(1, |requests| requests.config().depth);
        let mut records = [<Record as provider::Record>::blank(); BATCH];
        // liburma refuses a count above the depth.
        let (room, start) = (depth.min(BATCH), records.as_mut_ptr().cast());
        let mut desk = self.endpoint.queue.0.gate.enter();
        loop {
            // SAFETY: the handle is live, its gate is held, and there is room for the records.
            let count = unsafe {
                match handle {
                    Handle::Jetty(raw) => library.urma_flush_jetty(raw.get(), room as _, start),
                    Handle::Jfs(raw) => library.urma_flush_jfs(raw.get(), room as _, start),
                }
            };
            // A bonded JFS cannot be flushed, and its requests wait for the deletion.
            let Ok(count @ 1..) = usize::try_from(count) else { return };
            // SAFETY: the array is initialised, and has at least `room` records.
            let flushed =
                unsafe { std::slice::from_raw_parts(start.cast::<Record>(), count.min(room)) };
            desk.flushed.extend(flushed);
            desk.needs_care = true;
        }
    }

    fn finish(mut self) {
        let endpoint = &mut *self.endpoint;
        let report = endpoint.report.take();
        (endpoint.claims, endpoint.subject) = (Vec::new(), None);
        let outcome = match self.unbind() {
            Ok(()) => delete_when_harmless(self),
            // SAFETY: a bound jetty cannot be deleted, so this is that outcome too.
            Err(error) => unsafe { self.release(Err(error)) },
        };
        if let Some(report) = report {
            report.get_or_init(|| outcome);
        }
    }

    fn unbind(&mut self) -> Result<()> {
        let endpoint = &mut *self.endpoint;
        if let (Handle::Jetty(raw), Some(_)) = (endpoint.handle, &endpoint.bound) {
            // SAFETY: the jetty is live and bound, and nothing posts to it any more.
            status("urma_unbind_jetty", unsafe {
                endpoint.library().urma_unbind_jetty(raw.get())
            })?;
        }
        Ok(())
    }
}

impl Doomed for Teardown {
    fn number(&self) -> u32 {
        self.endpoint.id.id
    }

    fn listing(&self) -> Option<Listing> {
        self.endpoint.handle.listing(self.number())
    }

    fn completion_queues(&self) -> [&CompletionQueueHandle; 2] {
        self.endpoint.queues()
    }

    fn may_receive(&self) -> bool {
        matches!(self.endpoint.handle, Handle::Jetty(_)) && !self.has_failed
    }

    unsafe fn delete(&self) -> (&'static str, sys::urma_status_t) {
        let library = self.endpoint.library();
        // SAFETY: the handle is live and unbound, and the caller vouches for the rest.
        unsafe {
            match self.endpoint.handle {
                Handle::Jetty(raw) => ("urma_delete_jetty", library.urma_delete_jetty(raw.get())),
                Handle::Jfs(raw) => ("urma_delete_jfs", library.urma_delete_jfs(raw.get())),
            }
        }
    }

    unsafe fn release(mut self, deleted: Result<()>) -> Result<()> {
        if let Err(error) = deleted {
            leak(self, "a send queue, its buffers and its parents", &error);
            return Err(error);
        }
        // A spare's number is still its predecessor's.
        if let (Handle::Jetty(_), Some(_)) = (self.endpoint.handle, &self.requests) {
            let mut desk = self.endpoint.queues()[1].0.gate.enter();
            desk.peers.iter_mut().for_each(|peers| peers.forget_jetty(self.number()));
        }
        // SAFETY: the queue is deleted.
        drop(self.requests.take().map(|requests| unsafe { requests.retire() }));
        self.endpoint.jfr.take().and_then(Arc::into_inner).map_or(Ok(()), |jfr| jfr.delete())
    }
}

/// An endpoint that nobody has used, so it is deleted without draining.
pub(super) struct Spare(ManuallyDrop<Endpoint>);

impl Spare {
    pub fn new(endpoint: Endpoint) -> Self {
        Self(ManuallyDrop::new(endpoint))
    }

    pub fn into_inner(self) -> Endpoint {
        // SAFETY: the spare is never dropped, so the endpoint is taken once.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }
    }
}

impl Deref for Spare {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.0
    }
}

impl DerefMut for Spare {
    fn deref_mut(&mut self) -> &mut Endpoint {
        &mut self.0
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        let endpoint = Box::new(unsafe { ManuallyDrop::take(&mut self.0) });
        Teardown { requests: None, endpoint, has_failed: false }.finish();
    }
}

/// Tears a queue down and waits for the outcome, polling those of `queues` that it completes on.
pub(super) fn close<'a>(
    mut sender: Sender,
    queues: impl IntoIterator<Item = &'a mut CompletionQueue>,
) -> Result<Vec<Completion>> {
    /// How long another thread's poller gets beyond the drain timeout.
    const GRACE: Duration = Duration::from_secs(1);

    let endpoint = sender.endpoint_mut();
    let (id, report) = (endpoint.connection(), endpoint.report.insert(Arc::default()).clone());
    let own = endpoint.queues();
    let is_own = |queue: &&mut CompletionQueue| own.iter().any(|own| own.is_same(queue.as_ref()));
    let mut queues: Vec<_> = queues.into_iter().filter(is_own).collect();
    let polls_all = queues.len() > usize::from(!own[0].is_same(own[1]));
    let patience = (!polls_all).then(|| endpoint.drain_timeout.saturating_add(GRACE));
    drop(sender);

    let (deadline, mut backoff) = (Deadline::after(patience), Backoff::default());
    loop {
        if let Some(outcome) = report.get() {
            outcome.clone()?;
            queues.iter_mut().try_for_each(|queue| queue.catch_up())?;
            return Ok(queues.iter_mut().flat_map(|queue| queue.take_completions(id)).collect());
        } else if deadline.has_passed() {
            return Err(Error::new(
                ErrorKind::TimedOut,
                "close",
                "nobody polled its completion queue",
            )
            .with_cure("pass the completion queue to close, or poll it on another thread"));
        }
        if queues.iter_mut().map(|queue| queue.pump()).sum::<Result<usize>>()? == 0 {
            backoff.pause(deadline);
        }
    }
}
