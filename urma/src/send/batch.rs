//! Several requests under one doorbell.

use std::marker::PhantomData;
use std::{fmt, ptr};

use verbs_core::provider::AnyOperand;

use super::{SendOptions, Sender, To, Work, is_not_queued, post_error};
use crate::{Error, Payload, Refused, Result, Rm, Sink};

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

impl Enlisting<'_> {
    #[inline(always)]
    pub fn send<P: AnyOperand>(&mut self, to: To, source: P, tag: u64) -> Result<(), Refused<P>> {
        match self.0.stage_send(to, source, tag) {
            Ok(staged) => {
                let target = self.0.target(to);
                // SAFETY: it was just staged with one piece, and there is room as in `post`.
                unsafe { self.0.chain.push(&staged, target, Work::Send, &SendOptions::new()) };
                Ok(())
            }
            Err(source) => self.send_slowly(to, source, tag),
        }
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
        Self { sender: Enlisting(sender), mode: PhantomData }
    }

    /// Posts a receive to the jetty. Receives share no doorbell with sends, so it is posted at once,
    /// and stays posted if the batch is dropped.
    #[inline(always)]
    pub fn post_recv<S: Sink>(&mut self, sink: S, tag: u64) -> Result<(), Refused<S>> {
        match &self.sender.0.endpoint.jfr {
            // SAFETY: a jetty's JFR is open.
            Some(jfr) => unsafe { jfr.post(sink, tag) },
            None => {
                Err(Refused::new(Error::invalid("post", "a send queue cannot receive"), Some(sink)))
            }
        }
    }

    /// Posts a receive for each sink and tag, as [`post_recv`](Self::post_recv) does.
    ///
    /// A refusal ends it: earlier ones stay posted, and later ones in the iterator.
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

    /// How many requests it has.
    pub fn len(&self) -> usize {
        self.sender.0.chain.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Posts the requests. A refusal gives the tag and payload of each that was not posted, in order;
    /// the others complete as usual.
    pub fn submit(mut self) -> Result<(), Refused<Vec<(u64, Payload)>>> {
        let sender = &mut *self.sender.0;
        let len = sender.chain.len();
        // Bonding sends a whole list to its first target, and does not say how much of it it took.
        let step = if sender.queue.context().is_bonding() { 1 } else { len.max(1) };
        let mut first = 0;
        while first < len {
            let end = first + step;
            // SAFETY: the requests are in the chain, linked in order, and staged.
            let posted = unsafe {
                (*sender.chain.request(end - 1)).next = ptr::null_mut();
                let list = sender.chain.request(first);
                sender.ring(list)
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
