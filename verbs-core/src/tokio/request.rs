//! A request between its posting and its completion.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use super::Pollable;
use super::mailbox::{Mailbox, Ticket, Turn, is_incoming};
use crate::completion::Details;
use crate::payload::Operand;
use crate::util::lock;
use crate::{Completion, Error, Refused, Result};

/// The right to one request's completion.
pub(super) struct Claim<'a, D: Details> {
    /// `None` once it has been used.
    mailbox: Option<&'a Mailbox<D>>,
    ticket: usize,
}

impl<'a, D: Details> Claim<'a, D> {
    #[inline(always)]
    pub fn new(mailbox: &'a Mailbox<D>, ticket: usize) -> Self {
        Self { mailbox: Some(mailbox), ticket }
    }

    #[inline(always)]
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Completion<D>>> {
        let Some(mailbox) = self.mailbox else { return Poll::Ready(Err(polled_twice())) };
        let desk = &mut lock(mailbox).desk;
        if let Ticket::Pending(waker) = &mut desk.tickets[self.ticket] {
            return wait(waker, cx, desk.failure.as_ref()).map(Err);
        }
        self.mailbox = None;
        Poll::Ready(match desk.redeem(self.ticket) {
            Ticket::Done(completion) => Ok(completion),
            _ => Err(polled_twice()),
        })
    }

    #[inline(never)]
    fn abandon(mailbox: &Mailbox<D>, ticket: usize) {
        let mut state = lock(mailbox);
        let desk = &mut state.desk;
        let (mut reader, mut litter) = (None, None);
        match std::mem::replace(&mut desk.tickets[ticket], Ticket::Abandoned) {
            Ticket::Done(completion) => {
                desk.redeem(ticket);
                if is_incoming(&completion) {
                    desk.messages.push_back(completion);
                    reader = desk.line(Turn::Message).head();
                } else {
                    litter = Some(Ticket::Done(completion));
                }
            }
            pending => litter = Some(pending),
        }
        drop(state);
        drop(litter);
        reader.into_iter().for_each(Waker::wake);
    }
}

#[inline(never)]
fn wait(waker: &mut Option<Waker>, cx: &Context<'_>, failure: Option<&Error>) -> Poll<Error> {
    match (failure, waker) {
        (Some(error), _) => return Poll::Ready(error.clone()),
        (None, Some(waker)) => waker.clone_from(cx.waker()),
        (None, waker) => *waker = Some(cx.waker().clone()),
    }
    Poll::Pending
}

#[cold]
fn polled_twice() -> Error {
    Error::invalid("poll", "the request's future has finished already")
}

impl<D: Details> Drop for Claim<'_, D> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(mailbox) = self.mailbox {
            Self::abandon(mailbox, self.ticket);
        }
    }
}

/// A request that has been posted. Await it to have its memory back, with or without an error.
///
/// # Cancel safety
///
/// It can be awaited by reference, again and again. If it is dropped, the request runs on, its memory
/// is released when it completes, and a failure goes unseen.
#[must_use = "the request's outcome and memory come only by awaiting it"]
pub struct InFlight<'a, Q: Pollable, S> {
    claim: Claim<'a, Q::Details>,
    operand: PhantomData<fn() -> S>,
}

impl<'a, Q: Pollable, S> InFlight<'a, Q, S> {
    #[inline(always)]
    pub(super) fn new(claim: Claim<'a, Q::Details>) -> Self {
        Self { claim, operand: PhantomData }
    }
}

impl<Q: Pollable, S: Operand> Future for InFlight<'_, Q, S> {
    type Output = Result<S, Refused<S>>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().claim.poll(cx).map(|completion| match completion {
            Ok(completion) if completion.is_ok() => S::from_payload(completion.into_payload())
                .ok_or_else(|| Refused::new(foreign_tag(), None)),
            other => Err(failed(other)),
        })
    }
}

#[cold]
fn failed<D: Details, S: Operand>(completion: Result<Completion<D>>) -> Refused<S> {
    match completion {
        Ok(completion) => {
            let error = completion.result().err().unwrap_or_else(foreign_tag);
            Refused::new(error, S::from_payload(completion.into_payload()))
        }
        Err(error) => Refused::new(error, None),
    }
}

#[cold]
fn foreign_tag() -> Error {
    Error::invalid("poll", "a request that was posted directly took this request's tag")
}

impl<Q: Pollable, S> fmt::Debug for InFlight<'_, Q, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InFlight").finish_non_exhaustive()
    }
}
