//! Several requests for one doorbell.

use verbs_core::provider::AnyOperand;

use super::stage::Plan;
use super::{Endpoint, RecvOptions, SendOptions};
use crate::{Payload, Peer, Refused, RemoteSlice, Result, Sink, Source};

/// Requests that reach the provider together, so that it can ring the NIC once.
///
/// Each is checked as it is added, as by the endpoint's method of the same name. Dropping the
/// batch withdraws them all, and drops their payloads.
#[derive(Debug)]
#[must_use = "nothing is posted until the batch is submitted"]
#[doc(alias = "FI_MORE")]
pub struct Batch<'a>(&'a mut Endpoint);

impl Endpoint {
    /// Starts a batch.
    pub fn batch(&mut self) -> Batch<'_> {
        // What a forgotten batch staged stays in the ledger until the endpoint closes.
        self.batch.clear();
        Batch(self)
    }
}

impl Batch<'_> {
    /// Adds a send.
    #[inline]
    pub fn post_send<S: Source>(
        &mut self,
        peer: &Peer,
        source: S,
        tag: u64,
    ) -> Result<(), Refused<S>> {
        self.post_send_with(peer, source, tag, &SendOptions::new())
    }

    /// Adds a send with options.
    #[inline]
    pub fn post_send_with<S: Source>(
        &mut self,
        peer: &Peer,
        source: S,
        tag: u64,
        options: &SendOptions,
    ) -> Result<(), Refused<S>> {
        self.add(self.0.plan_send(peer, tag, options), source)
    }

    /// Adds a receive.
    #[inline]
    pub fn post_recv<S: Sink>(&mut self, sink: S, tag: u64) -> Result<(), Refused<S>> {
        self.add(self.0.plan_receive(tag, &RecvOptions::new()), sink)
    }

    /// Adds a write.
    #[inline]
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
    #[inline]
    pub fn post_write_with<S: Source>(
        &mut self,
        peer: &Peer,
        source: S,
        to: RemoteSlice,
        tag: u64,
        options: &SendOptions,
    ) -> Result<(), Refused<S>> {
        self.add(self.0.plan_write(peer, to, tag, options), source)
    }

    /// Adds a read.
    #[inline]
    pub fn post_read<S: Sink>(
        &mut self,
        peer: &Peer,
        sink: S,
        from: RemoteSlice,
        tag: u64,
    ) -> Result<(), Refused<S>> {
        self.add(self.0.plan_read(peer, from, tag), sink)
    }

    /// How many requests it holds.
    pub fn len(&self) -> usize {
        self.0.batch.len()
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.0.batch.is_empty()
    }

    /// Posts the requests in order. If the provider refuses one, those before it stay posted, and the
    /// error gives back the tag and payload of each that is surely not under way.
    pub fn submit(mut self) -> Result<(), Refused<Vec<(u64, Payload)>>> {
        let endpoint = &mut *self.0;
        let (raw, contexts) = (endpoint.as_raw(), endpoint.contexts);
        // Sends and receives have a doorbell each, which the last of a run rings.
        let (mut posted, mut status) = (0, 0);
        let turn = endpoint.turn.lock();
        let mut rest = endpoint.batch.as_mut_slice();
        while let [work, later @ ..] = rest {
            let is_receive = work.order.verb.is_receive();
            let more = later.first().is_some_and(|next| next.order.verb.is_receive() == is_receive);
            // SAFETY: the request is staged here and not posted, and this is the turn.
            status = unsafe { work.post(raw, contexts.claim(work.id), more) };
            if status != 0 {
                break;
            }
            (posted, rest) = (posted + 1, later);
        }
        drop(turn);
        let Some(verb) = endpoint.batch.get(posted).map(|work| work.order.verb) else {
            endpoint.batch.clear();
            return Ok(());
        };
        let (error, not_queued) = endpoint.judge(verb.call(), status);
        endpoint.batch.drain(..posted + usize::from(!not_queued));
        let mut returned: Vec<_> = std::iter::from_fn(|| self.withdraw_last()).collect();
        returned.reverse();
        Err(Refused::new(error, Some(returned)))
    }

    #[inline(always)]
    fn add<P: AnyOperand>(&mut self, plan: Result<Plan>, operand: P) -> Result<(), Refused<P>> {
        let work = self.0.stage(plan, operand)?;
        self.0.batch.push(work);
        Ok(())
    }

    fn withdraw_last(&mut self) -> Option<(u64, Payload)> {
        let work = self.0.batch.pop()?;
        // SAFETY: the batch borrows the endpoint, so this is its queue's last request, and unposted.
        Some(unsafe { self.0.queue_for(work.order.verb).withdraw(work.id) })
    }
}

impl Drop for Batch<'_> {
    #[inline]
    fn drop(&mut self) {
        while !self.is_empty() {
            self.withdraw_last();
        }
    }
}
