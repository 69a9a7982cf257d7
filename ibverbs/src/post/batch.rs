//! Several requests under one doorbell.

use std::fmt;
use std::marker::PhantomData;

use verbs_core::provider::{AnyOperand, InOrder};

use super::send::PendingSends;
use super::{Limits, Pending, SendOptions, Work};
use crate::{Payload, QueuePair, Rc, Ready, Refused, Result, Sink, State, Transport, sys};

/// Requests that reach the device together, on [`submit`](Self::submit).
///
/// Each is checked and takes its place in the queue when it is added. Dropping the batch withdraws
/// them, and drops their payloads.
#[must_use = "nothing is posted until the batch is submitted"]
pub struct Batch<'a, T = Rc, S = Ready> {
    receives: Pending<'a, sys::ibv_qp, sys::ibv_recv_wr, InOrder>,
    sends: PendingSends<'a>,
    limits: &'a Limits,
    kind: PhantomData<(T, S)>,
}

impl<T: Transport, S: State> QueuePair<T, S> {
    /// Starts requests that share a doorbell: one for its receives, and one for the rest.
    #[inline(always)]
    pub fn batch(&mut self) -> Batch<'_, T, S> {
        let core = &mut **self.core;
        Batch {
            receives: core.receiver.start_list(),
            sends: core.sender.poster.start_list(),
            limits: &core.sender.limits,
            kind: PhantomData,
        }
    }
}

impl<T, S> Batch<'_, T, S> {
    /// Adds a receive: see [`QueuePair::post_recv`].
    #[inline(always)]
    pub fn post_recv<P: Sink>(&mut self, sink: P, tag: u64) -> Result<(), Refused<P>> {
        self.receives.receive(sink, tag)
    }

    #[inline(always)]
    pub(super) fn post<P: AnyOperand>(
        &mut self,
        operand: P,
        work: Work,
        tag: u64,
        options: &SendOptions,
    ) -> Result<(), Refused<P>> {
        self.sends.post(operand, work, tag, options, self.limits)
    }

    #[inline(always)]
    pub(super) fn send<P: AnyOperand>(&mut self, source: P, tag: u64) -> Result<(), Refused<P>> {
        self.post(source, Work::Send, tag, &SendOptions::new())
    }

    /// How many requests it has.
    pub fn len(&self) -> usize {
        self.receives.len() + self.sends.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Posts the receives, then the rest. A refusal gives the tag and payload of each request that was
    /// not posted, in that order; the others complete as usual.
    #[inline(always)]
    pub fn submit(mut self) -> Result<(), Refused<Vec<(u64, Payload)>>> {
        match self.receives.submit() {
            Ok(()) => self.sends.submit(),
            Err(refused) => Err(extended(refused, self.sends.withdraw())),
        }
    }
}

#[cold]
fn extended<T>(refused: Refused<Vec<T>>, more: Vec<T>) -> Refused<Vec<T>> {
    let (error, unposted) = refused.into_parts();
    Refused::new(error, Some(unposted.into_iter().flatten().chain(more).collect()))
}

impl<T, S> fmt::Debug for Batch<'_, T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("len", &self.len()).finish()
    }
}
