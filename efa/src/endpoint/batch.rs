//! Several requests for one doorbell.

use std::fmt;

use efa_sys::{FI_MORE, fid_ep};
use verbs_core::provider::{AnyOperand, unlikely};

use super::stage::Plan;
use super::work::{Verb, Work};
use super::{Endpoint, RecvOptions, SendOptions};
use crate::{Payload, Peer, Refused, RemoteSlice, Result, Sink, Source};

/// Requests that reach the provider together, so that it can ring the NIC once for the receives and
/// once for the rest.
///
/// Each is checked as it is added, as by the endpoint's method of the same name. Dropping the batch
/// withdraws them all, and drops their payloads. Those of a forgotten batch stay with the endpoint
/// until it closes.
#[must_use = "nothing is posted until the batch is submitted"]
#[doc(alias = "FI_MORE")]
pub struct Batch<'a> {
    endpoint: &'a mut Endpoint,
    receives: List,
    sends: List,
}

/// The requests that one queue has staged last and not posted, in the endpoint's room for them.
#[derive(Clone, Copy)]
struct List {
    start: *mut Work,
    end: *mut Work,
}

// SAFETY: it stands for a unique borrow of requests, which are `Send`.
unsafe impl Send for List {}
// SAFETY: a shared reference only reads the addresses.
unsafe impl Sync for List {}

impl List {
    #[inline(always)]
    fn len(self) -> usize {
        (self.end.addr() - self.start.addr()) / size_of::<Work>()
    }

    /// Posts and removes requests until the provider refuses one, and gives the last status.
    ///
    /// # Safety
    ///
    /// It needs the turn, and the list's own endpoint.
    #[inline(always)]
    unsafe fn post(&mut self, endpoint: *mut fid_ep, usual: Verb) -> isize {
        if self.start == self.end {
            return 0;
        }
        let mut work = self.start;
        // SAFETY: passed on from the caller, and the list is not empty.
        unsafe {
            (*self.end.sub(1)).flags &= !FI_MORE;
            loop {
                let status = if (*work).verb == usual {
                    Work::post(work, usual, endpoint)
                } else {
                    unlikely();
                    Work::post(work, (*work).verb, endpoint)
                };
                if status != 0 {
                    self.start = work;
                    return status;
                }
                work = work.add(1);
                if work == self.end {
                    self.start = work;
                    return 0;
                }
            }
        }
    }

    /// Takes every request back, and gives them in order.
    #[cold]
    #[inline(never)]
    fn withdraw(self, endpoint: &mut Endpoint) -> Vec<(u64, Payload)> {
        // SAFETY: the batch borrows the endpoint, so each in turn is its queue's last, and unposted.
        let withdraw = |index| unsafe {
            let work = self.start.add(index);
            endpoint.queue_for((*work).verb).withdraw((*work).id)
        };
        let mut returned: Vec<_> = (0..self.len()).rev().map(withdraw).collect();
        returned.reverse();
        returned
    }
}

impl Endpoint {
    /// Starts a batch.
    #[inline(always)]
    pub fn batch(&mut self) -> Batch<'_> {
        let [receives, sends] = &mut self.lists;
        let empty = |start| List { start, end: start };
        let (receives, sends) =
            (empty(receives.as_mut_ptr().cast()), empty(sends.as_mut_ptr().cast()));
        Batch { endpoint: self, receives, sends }
    }

    /// `failed` starts with the request that was refused.
    #[cold]
    #[inline(never)]
    fn refuse_lists(
        &mut self,
        status: isize,
        mut failed: List,
        untried: List,
    ) -> Refused<Vec<(u64, Payload)>> {
        // SAFETY: the list is not empty.
        let (error, not_queued) = self.judge(unsafe { (*failed.start).verb }.call(), status);
        failed.start = failed.start.wrapping_add((!not_queued).into());
        let returned = [failed, untried].into_iter().flat_map(|list| list.withdraw(self));
        Refused::new(error, Some(returned.collect()))
    }
}

impl Batch<'_> {
    /// Adds a send.
    #[inline(always)]
    pub fn post_send<S: Source>(
        &mut self,
        peer: &Peer,
        source: S,
        tag: u64,
    ) -> Result<(), Refused<S>> {
        self.post_send_with(peer, source, tag, &SendOptions::new())
    }

    /// Adds a send with options.
    #[inline(always)]
    pub fn post_send_with<S: Source>(
        &mut self,
        peer: &Peer,
        source: S,
        tag: u64,
        options: &SendOptions,
    ) -> Result<(), Refused<S>> {
        self.add::<_, false>(self.endpoint.plan_send(peer, tag, options), source)
    }

    /// Adds a receive.
    #[inline(always)]
    pub fn post_recv<S: Sink>(&mut self, sink: S, tag: u64) -> Result<(), Refused<S>> {
        self.post_recv_with(sink, tag, &RecvOptions::new())
    }

    /// Adds a receive with options.
    #[inline(always)]
    pub fn post_recv_with<S: Sink>(
        &mut self,
        sink: S,
        tag: u64,
        options: &RecvOptions<'_>,
    ) -> Result<(), Refused<S>> {
        self.add::<_, true>(self.endpoint.plan_receive(tag, options), sink)
    }

    /// Adds a receive for each sink and tag.
    ///
    /// A refusal ends it: earlier ones stay in the batch, and later ones in the iterator.
    #[inline(always)]
    pub fn post_recvs<S: Sink>(
        &mut self,
        sinks: impl IntoIterator<Item = (S, u64)>,
    ) -> Result<(), Refused<S>> {
        for (sink, tag) in sinks {
            self.post_recv(sink, tag)?;
        }
        Ok(())
    }

    /// Adds a send for each source and tag, as [`post_recvs`](Self::post_recvs) adds receives.
    #[inline(always)]
    pub fn post_sends<S: Source>(
        &mut self,
        peer: &Peer,
        sources: impl IntoIterator<Item = (S, u64)>,
    ) -> Result<(), Refused<S>> {
        for (source, tag) in sources {
            self.post_send(peer, source, tag)?;
        }
        Ok(())
    }

    /// Adds a write.
    #[inline(always)]
    pub fn post_write<S: Source>(
        &mut self,
        peer: &Peer,
        source: S,
        to: RemoteSlice,
        tag: u64,
    ) -> Result<(), Refused<S>> {
        self.post_write_with(peer, source, to, tag, &SendOptions::new())
    }

    /// Adds a write with options.
    #[inline(always)]
    pub fn post_write_with<S: Source>(
        &mut self,
        peer: &Peer,
        source: S,
        to: RemoteSlice,
        tag: u64,
        options: &SendOptions,
    ) -> Result<(), Refused<S>> {
        self.add::<_, false>(self.endpoint.plan_write(peer, to, tag, options), source)
    }

    /// Adds a read.
    #[inline(always)]
    pub fn post_read<S: Sink>(
        &mut self,
        peer: &Peer,
        sink: S,
        from: RemoteSlice,
        tag: u64,
    ) -> Result<(), Refused<S>> {
        self.post_read_with(peer, sink, from, tag, &SendOptions::new())
    }

    /// Adds a read with options.
    #[inline(always)]
    pub fn post_read_with<S: Sink>(
        &mut self,
        peer: &Peer,
        sink: S,
        from: RemoteSlice,
        tag: u64,
        options: &SendOptions,
    ) -> Result<(), Refused<S>> {
        self.add::<_, false>(self.endpoint.plan_read(peer, from, tag, options), sink)
    }

    /// How many requests it holds.
    pub fn len(&self) -> usize {
        self.receives.len() + self.sends.len()
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Posts the receives in order, then the rest. If the provider refuses one, those before it stay
    /// posted, and the error gives back the tag and payload of each that is surely not under way.
    #[inline(always)]
    pub fn submit(self) -> Result<(), Refused<Vec<(u64, Payload)>>> {
        let mut batch = std::mem::ManuallyDrop::new(self);
        let Self { endpoint, receives, sends } = &mut *batch;
        // SAFETY: this is the turn.
        let status = endpoint.in_turn(|raw| unsafe {
            match receives.post(raw, Verb::Receive) {
                0 => sends.post(raw, Verb::Send),
                status => status,
            }
        });
        let (failed, untried) =
            if receives.len() > 0 { (*receives, *sends) } else { (*sends, *receives) };
        if failed.len() == 0 { Ok(()) } else { Err(endpoint.refuse_lists(status, failed, untried)) }
    }

    #[inline(always)]
    fn add<P: AnyOperand, const IS_RECEIVE: bool>(
        &mut self,
        mut plan: Result<Plan>,
        operand: P,
    ) -> Result<(), Refused<P>> {
        if let Ok(plan) = &mut plan {
            plan.order.flags |= FI_MORE;
        }
        let list = if IS_RECEIVE { &mut self.receives } else { &mut self.sends };
        // SAFETY: the list has room for as many requests as its queue, which holds all that it has.
        unsafe { self.endpoint.stage(plan, operand, list.end) }?;
        list.end = list.end.wrapping_add(1);
        Ok(())
    }
}

impl Drop for Batch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // Both are withdrawn before any payload's drop can panic.
        drop((self.receives.withdraw(self.endpoint), self.sends.withdraw(self.endpoint)));
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("len", &self.len()).finish_non_exhaustive()
    }
}
