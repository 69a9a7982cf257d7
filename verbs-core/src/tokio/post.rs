//! A request's wait for room, and its posting.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::apart;
use super::glue::Attachable;
use super::mailbox::{Desk, Mailbox, Ticket, Turn, tag_of};
use super::queue::{AsyncQueue, DetailsOf, Entered};
use super::request::polled_twice;
use super::router::Errand;
use super::waiting::Waiting;
use crate::{ErrorKind, Refused};

/// Takes a ticket, and room in the send queue.
pub(super) const REQUEST: u8 = 0;
/// Takes neither.
pub(super) const RECEIVE: u8 = 1;
/// Takes a ticket.
pub(super) const MATCHING: u8 = 2;

/// Calls `post` when its turn has come, and then `finish` with the ticket.
pub(super) struct Post<'a, T: Attachable, S, F, G, const KIND: u8> {
    stage: Stage<'a, T, S>,
    post: F,
    finish: G,
}

enum Stage<'a, T: Attachable, S> {
    Fresh(&'a AsyncQueue<T>, S),
    Waiting(Waiting<'a, DetailsOf<T>>, &'a AsyncQueue<T>, S),
    Over,
}

// No field is ever pinned.
impl<T: Attachable, S, F, G, const KIND: u8> Unpin for Post<'_, T, S, F, G, KIND> {}

/// A request's mailbox and ticket, or why it has none.
type Posted<'a, T, S> = Result<(&'a Mailbox<DetailsOf<T>>, usize), Refused<S>>;

impl<'a, T: Attachable, S, F, G, const KIND: u8> Post<'a, T, S, F, G, KIND>
where
    F: FnMut(&mut T, S, u64) -> Result<(), Refused<S>>,
{
    const TURN: Turn = if KIND == REQUEST { Turn::Send } else { Turn::PostReceive };

    #[inline(always)]
    pub fn new<R>(owner: &'a AsyncQueue<T>, operand: S, post: F, finish: G) -> Self
    where
        G: Fn(&'a Mailbox<DetailsOf<T>>, usize) -> R,
    {
        Self { stage: Stage::Fresh(owner, operand), post, finish }
    }

    #[inline(always)]
    fn record(desk: &mut Desk<DetailsOf<T>>, ticket: Ticket) {
        desk.room -= usize::from(KIND == REQUEST);
        if KIND != RECEIVE {
            desk.issue(ticket);
        }
    }

    /// The usual case, which touches no memory of the future's.
    #[inline(always)]
    fn begin(
        &mut self,
        owner: &'a AsyncQueue<T>,
        operand: S,
        cx: &Context<'_>,
    ) -> Poll<Posted<'a, T, S>> {
        let mut entered = owner.enter();
        let mailbox = entered.mailbox();
        let (desk, queue) = entered.parts();
        if desk.is_hindered(Self::TURN) || (KIND == REQUEST && desk.room == 0) {
            drop(entered);
            return apart(|| self.resume(Waiting::new(mailbox, Self::TURN), owner, operand, cx));
        }
        let ticket = desk.next_ticket();
        if let Err(refused) = (self.post)(queue, operand, tag_of(ticket)) {
            let waiting = Waiting::new(mailbox, Self::TURN);
            return self.refused(waiting, owner, entered, refused, cx).map(Err);
        }
        Self::record(desk, Ticket::Pending);
        drop(entered);
        owner.alarm.ring();
        Poll::Ready(Ok((mailbox, ticket)))
    }

    /// Posts if it is this request's turn, and waits in line otherwise.
    #[cold]
    #[inline(never)]
    fn resume(
        &mut self,
        mut waiting: Waiting<'a, DetailsOf<T>>,
        owner: &'a AsyncQueue<T>,
        operand: S,
        cx: &Context<'_>,
    ) -> Poll<Posted<'a, T, S>> {
        let mut entered = owner.enter();
        let (desk, queue) = entered.parts();
        if let Some(error) = &desk.failure {
            return Poll::Ready(Err(Refused::new(error.clone(), Some(operand))));
        } else if !waiting.is_next(desk) || (KIND == REQUEST && desk.room == 0) {
            let _replaced = waiting.join(desk, cx.waker());
            drop(entered);
            self.stage = Stage::Waiting(waiting, owner, operand);
            return Poll::Pending;
        }
        let ticket = desk.next_ticket();
        if let Err(refused) = (self.post)(queue, operand, tag_of(ticket)) {
            return self.refused(waiting, owner, entered, refused, cx).map(Err);
        }
        Self::record(desk, Ticket::Pending);
        drop(entered);
        owner.alarm.ring();
        Poll::Ready(Ok((&owner.mailbox, ticket)))
    }

    /// Keeps the operand for another try, if the refusal is only back-pressure.
    #[cold]
    #[inline(never)]
    fn refused(
        &mut self,
        // Dropped after `entered`, since leaving a line takes the same lock.
        mut waiting: Waiting<'a, DetailsOf<T>>,
        owner: &'a AsyncQueue<T>,
        mut entered: Entered<'a, T>,
        refused: Refused<S>,
        cx: &Context<'_>,
    ) -> Poll<Refused<S>> {
        let desk = entered.parts().0;
        let operand = match refused.into_parts() {
            (error, Some(operand)) if error.kind() == ErrorKind::QueueFull => operand,
            (error, operand) => {
                if operand.is_none() {
                    // A request that the device may hold still yields a completion.
                    Self::record(desk, Ticket::Abandoned);
                }
                return Poll::Ready(Refused::new(error, operand));
            }
        };
        let _replaced = (KIND != REQUEST).then(|| waiting.join(desk, cx.waker()));
        drop(entered);
        if KIND == REQUEST {
            // The provider is not ready, perhaps only for this peer, so others may go first.
            waiting.leave();
        }
        self.stage = Stage::Waiting(waiting, owner, operand);
        owner.driver().ask(Errand::Retry(cx.waker().clone()));
        Poll::Pending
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
        let posted = ready!(match mem::replace(&mut this.stage, Stage::Over) {
            Stage::Fresh(owner, operand) => this.begin(owner, operand, cx),
            Stage::Waiting(waiting, owner, operand) => {
                apart(|| this.resume(waiting, owner, operand, cx))
            }
            Stage::Over => Poll::Ready(Err(Refused::new(polled_twice(), None))),
        });
        // It is so already. Saying it after the C call lets the compiler leave the drop out.
        mem::forget(mem::replace(&mut this.stage, Stage::Over));
        Poll::Ready(posted.map(|(mailbox, ticket)| (this.finish)(mailbox, ticket)))
    }
}
