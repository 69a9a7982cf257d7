//! A request's wait for room, and its posting.

use std::pin::Pin;
use std::task::{Context, Poll};

use super::glue::Attachable;
use super::mailbox::{Desk, Mailbox, Ticket, Turn, tag_of};
use super::queue::{AsyncQueue, DetailsOf};
use super::router::Errand;
use crate::util::unlikely;
use crate::{Error, ErrorKind, Refused};

/// Takes a ticket, and room in the send queue.
pub(super) const REQUEST: u8 = 0;
/// Takes neither.
pub(super) const RECEIVE: u8 = 1;
/// Takes a ticket.
pub(super) const MATCHING: u8 = 2;

/// Calls `post` when its turn has come, and then `finish` with the ticket.
pub(super) struct Post<'a, T: Attachable, S, F, G, const KIND: u8> {
    owner: &'a AsyncQueue<T>,
    /// Its number in the line, or zero.
    place: u64,
    operand: Option<S>,
    post: F,
    finish: G,
}

// No field is ever pinned.
impl<T: Attachable, S, F, G, const KIND: u8> Unpin for Post<'_, T, S, F, G, KIND> {}

impl<'a, T: Attachable, S, F, G, const KIND: u8> Post<'a, T, S, F, G, KIND> {
    const TURN: Turn = if KIND == REQUEST { Turn::Send } else { Turn::PostReceive };

    #[inline(always)]
    pub fn new<R>(owner: &'a AsyncQueue<T>, operand: S, post: F, finish: G) -> Self
    where
        F: FnMut(&mut T, S, u64) -> Result<(), Refused<S>>,
        G: Fn(&'a Mailbox<DetailsOf<T>>, usize) -> R,
    {
        Self { owner, place: 0, operand: Some(operand), post, finish }
    }

    #[inline(always)]
    fn record(desk: &mut Desk<DetailsOf<T>>, ticket: Ticket) {
        desk.room -= usize::from(KIND == REQUEST);
        if KIND != RECEIVE {
            desk.issue(ticket);
        }
    }

    /// Gives nothing if it may post now.
    #[cold]
    #[inline(never)]
    fn hindrance(
        &mut self,
        desk: &mut Desk<DetailsOf<T>>,
        cx: &Context<'_>,
    ) -> Option<Poll<Error>> {
        if let Some(error) = &desk.failure {
            Some(Poll::Ready(error.clone()))
        } else if desk.line(Self::TURN).is_next(self.place) && (KIND != REQUEST || desk.room > 0) {
            None
        } else {
            desk.wait(Self::TURN, &mut self.place, cx.waker());
            Some(Poll::Pending)
        }
    }

    /// Keeps the operand if the refusal is only back-pressure.
    #[cold]
    #[inline(never)]
    fn refused(
        &mut self,
        desk: &mut Desk<DetailsOf<T>>,
        refused: Refused<S>,
        cx: &Context<'_>,
    ) -> Option<Refused<S>> {
        let (error, operand) = refused.into_parts();
        if operand.is_none() {
            // A request that the device may hold still yields a completion.
            Self::record(desk, Ticket::Abandoned);
        } else if error.kind() == ErrorKind::QueueFull {
            self.operand = operand;
            if KIND != REQUEST {
                desk.wait(Self::TURN, &mut self.place, cx.waker());
            }
            return None;
        }
        Some(Refused::new(error, operand))
    }

    #[cold]
    #[inline(never)]
    fn retry_later(&mut self, cx: &Context<'_>) {
        // The provider is not ready, perhaps only for this peer, so others may go first.
        if KIND == REQUEST {
            self.owner.mailbox.leave(Self::TURN, &mut self.place);
        }
        self.owner.driver().ask(Errand::Retry(cx.waker().clone()));
    }
}

impl<'a, T: Attachable, S, F, G, R, const KIND: u8> Future for Post<'a, T, S, F, G, KIND>
where
    F: FnMut(&mut T, S, u64) -> Result<(), Refused<S>>,
    G: Fn(&'a Mailbox<DetailsOf<T>>, usize) -> R,
{
    type Output = Result<R, Refused<S>>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let (owner, mailbox) = (this.owner, &*this.owner.mailbox);
        let mut entered = owner.enter();
        let (desk, queue) = entered.parts();
        if (desk.is_hindered(Self::TURN) || (KIND == REQUEST && desk.room == 0))
            && let Some(hindrance) = this.hindrance(desk, cx)
        {
            return hindrance.map(|error| Err(Refused::new(error, this.operand.take())));
        }
        let (Some(queue), Some(operand)) = (queue, this.operand.take()) else {
            unlikely();
            return Poll::Ready(Err(Refused::new(finished(), None)));
        };
        let ticket = desk.next_ticket();
        if let Err(refused) = (this.post)(queue, operand, tag_of(ticket)) {
            let refused = this.refused(desk, refused, cx);
            drop(entered);
            if let Some(refused) = refused {
                return Poll::Ready(Err(refused));
            }
            this.retry_later(cx);
            return Poll::Pending;
        }
        Self::record(desk, Ticket::Pending);
        drop(entered);
        owner.alarm.ring();
        mailbox.leave(Self::TURN, &mut this.place);
        Poll::Ready(Ok((this.finish)(mailbox, ticket)))
    }
}

impl<T: Attachable, S, F, G, const KIND: u8> Drop for Post<'_, T, S, F, G, KIND> {
    #[inline(always)]
    fn drop(&mut self) {
        self.owner.mailbox.leave(Self::TURN, &mut self.place);
    }
}

#[cold]
fn finished() -> Error {
    Error::invalid("post", "the future has finished already")
}
