//! Several requests under one doorbell.

use std::marker::PhantomData;
use std::{fmt, ptr};

use verbs_core::provider::{AnyOperand, Cursor};

use super::chain::Frame;
use super::{SendOptions, Sender, To, Work, is_not_queued, post_error};
use crate::{Payload, Refused, Result, Rm, Sink};

/// Requests that reach the device together, on [`submit`](Self::submit).
///
/// Each is checked and takes its place in the queue when it is added. Dropping the batch withdraws
/// them, and drops their payloads.
#[must_use = "nothing is posted until the batch is submitted"]
pub struct Batch<'a, M = Rm> {
    pub(super) sender: Enlisting<'a>,
    mode: PhantomData<M>,
}

/// A sender whose chain has room for its whole queue, and holds the requests staged last.
pub(super) struct Enlisting<'a>(&'a mut Sender);

/// Keeps the fast loop's state in registers, and stores it however the loop ends.
struct Staging<'a> {
    sender: &'a mut Sender,
    cursor: Cursor,
    next: *mut Frame,
}

impl Drop for Staging<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: only this cursor has changed the queue, and only `next` the chain.
        unsafe {
            self.sender.requests.advance_to(self.cursor);
            self.sender.chain.extend_to(self.next);
        }
    }
}

impl Enlisting<'_> {
    #[inline(always)]
    pub fn send<P: AnyOperand>(&mut self, to: To, source: P, tag: u64) -> Result<(), Refused<P>> {
        self.send_all(to, std::iter::once((source, tag)))
    }

    #[inline(always)]
    pub fn send_all<P: AnyOperand>(
        &mut self,
        to: To,
        mut sources: impl Iterator<Item = (P, u64)>,
    ) -> Result<(), Refused<P>> {
        loop {
            let (frames, limits) = (self.0.chain.plain_sends(), self.0.limits);
            let end = if self.0.is_usual(to) { frames.end } else { frames.start };
            let cursor = self.0.requests.cursor();
            let mut staging = Staging { sender: self.0, cursor, next: frames.start };
            // This loop makes no call, and so keeps to registers.
            let (source, tag) = loop {
                let Some((source, tag)) = sources.next() else { return Ok(()) };
                if staging.next >= end {
                    break (source, tag);
                }
                let (requests, mut request) =
                    (&mut staging.sender.requests, limits.plain_send(tag));
                // SAFETY: nothing else changes the queue, and the frame is a plain send to this target.
                unsafe {
                    match requests.stage_plain_at(&mut staging.cursor, source, &mut request) {
                        Ok(staged) => staging.next = Frame::reuse(staging.next, &staged),
                        Err(source) => break (source, tag),
                    }
                }
            };
            drop(staging);
            self.send_in_new_frame(to, source, tag)?;
        }
    }

    #[inline(never)]
    fn send_in_new_frame<P: AnyOperand>(
        &mut self,
        to: To,
        source: P,
        tag: u64,
    ) -> Result<(), Refused<P>> {
        let sender = &mut *self.0;
        let (is_usual, target) = (sender.is_usual(to), sender.target(to));
        let staged = if is_usual {
            sender.requests.stage_plain(source, &mut sender.limits.plain_send(tag))
        } else {
            sender.note_other(to);
            sender.stage_send(to, source, tag)
        };
        // SAFETY: it was just staged with one piece, and there is room as in `post`.
        unsafe {
            match staged {
                Ok(staged) if is_usual => sender.chain.push_plain(&staged, target),
                Ok(staged) => sender.chain.push(&staged, target, Work::Send, &SendOptions::new()),
                Err(source) => return self.send_slowly(to, source, tag),
            }
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn send_slowly<P: AnyOperand>(
        &mut self,
        to: To,
        source: P,
        tag: u64,
    ) -> Result<(), Refused<P>> {
        self.post(to, source, Work::Send, tag, &SendOptions::new())
    }

    #[inline(always)]
    pub fn post<P: AnyOperand>(
        &mut self,
        to: To,
        operand: P,
        work: Work,
        tag: u64,
        options: &SendOptions,
    ) -> Result<(), Refused<P>> {
        // SAFETY: no request of the chain can complete yet, so the queue is full before the chain is.
        unsafe { self.0.enlist(to, operand, work, tag, options) }.map(drop)
    }

    /// Takes back the requests from `first` on, and gives them in order.
    ///
    /// # Safety
    ///
    /// The device must have none of them.
    unsafe fn withdraw(&mut self, first: usize) -> Vec<(u64, Payload)> {
        let Sender { chain, requests, .. } = &mut *self.0;
        let len = chain.len();
        // First, so that nothing is withdrawn a second time if this unwinds.
        chain.clear();
        // SAFETY: the chain still has their frames, and they are taken back newest first.
        let withdraw = |index| unsafe { requests.withdraw((*chain.request(index)).user_ctx) };
        let mut withdrawn: Vec<_> = (first..len).rev().map(withdraw).collect();
        withdrawn.reverse();
        withdrawn
    }
}

impl<'a, M> Batch<'a, M> {
    #[inline]
    pub(crate) fn new(sender: &'a mut Sender) -> Self {
        sender.chain.restart(sender.depth());
        sender.receives.restart();
        Self { sender: Enlisting(sender), mode: PhantomData }
    }

    /// Adds a receive for the jetty. Receives are posted before the other requests.
    #[inline(always)]
    pub fn post_recv<S: Sink>(&mut self, sink: S, tag: u64) -> Result<(), Refused<S>> {
        self.post_recvs([(sink, tag)])
    }

    /// Adds a receive for each sink and tag, for less than one call each would cost.
    ///
    /// A refusal ends it: earlier ones stay in the batch, and later ones in the iterator.
    #[inline(always)]
    pub fn post_recvs<S: Sink>(
        &mut self,
        sinks: impl IntoIterator<Item = (S, u64)>,
    ) -> Result<(), Refused<S>> {
        let Sender { receives, endpoint, .. } = &mut *self.sender.0;
        // SAFETY: the batch has the jetty to itself.
        unsafe { receives.add(endpoint.jfr.as_deref(), sinks.into_iter()) }
    }

    /// How many requests it has.
    pub fn len(&self) -> usize {
        self.sender.0.chain.len() + self.sender.0.receives.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Posts the requests. A refusal gives the tag and payload of each that was not posted, receives first;
    /// the others complete as usual.
    pub fn submit(mut self) -> Result<(), Refused<Vec<(u64, Payload)>>> {
        let sender = &mut *self.sender.0;
        if let Some(jfr) = &sender.endpoint.jfr {
            // SAFETY: the batch has the jetty to itself, and the device has none of its other requests.
            unsafe {
                if let Err((error, mut unposted)) = sender.receives.submit(jfr) {
                    unposted.extend(self.sender.withdraw(0));
                    return Err(Refused::new(error, Some(unposted)));
                }
            }
        }
        let len = sender.chain.len();
        // Bonding sends a whole list to its first target, and does not say how much of it it took.
        let step = if sender.limits.is_bonding { 1 } else { len.max(1) };
        let mut first = 0;
        while first < len {
            let end = first + step;
            // SAFETY: the requests are in the chain, linked in order, and staged.
            let posted = unsafe {
                let (list, last) = (sender.chain.request(first), sender.chain.request(end - 1));
                let next = std::mem::replace(&mut (*last).next, ptr::null_mut());
                let posted = sender.ring(list);
                (*last).next = next;
                posted
            };
            if let Err((code, bad)) = posted {
                let named = (first..end).find(|&index| sender.chain.request(index) == bad);
                let known = named.or((step == 1 && is_not_queued(code, false)).then_some(first));
                let error = post_error(sender.endpoint.handle.post_call(), code);
                // SAFETY: the device has nothing from the rejected request on, or beyond its list.
                let unposted = unsafe { self.sender.withdraw(known.unwrap_or(end)) };
                if known.is_none() {
                    self.sender.0.requests.hold();
                }
                return Err(Refused::new(error, Some(unposted)));
            }
            first = end;
        }
        sender.chain.clear();
        Ok(())
    }
}

impl Drop for Enlisting<'_> {
    #[inline]
    fn drop(&mut self) {
        if let (1.., Some(jfr)) = (self.0.receives.len(), &self.0.endpoint.jfr) {
            // SAFETY: the batch had the jetty to itself, and submitting leaves no receive in it.
            drop(unsafe { self.0.receives.withdraw(jfr, 0) });
        }
        if self.0.chain.len() > 0 {
            // SAFETY: submitting empties the chain, so the device has none of them.
            drop(unsafe { self.withdraw(0) });
        }
    }
}

impl<M> fmt::Debug for Batch<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("len", &self.len()).finish()
    }
}
