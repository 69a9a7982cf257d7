//! A queue whose requests are futures.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use super::glue::{Attachable, RawPollable};
use super::inbox::{NextMessage, Received, received};
use super::mailbox::{Desk, Mailbox, Place, State, Ticket, Turn, tag_of};
use super::request::Claim;
use super::router::Errand;
use super::{Driver, InFlight, unblock};
use crate::util::lock;
use crate::{Completion, ConnectionId, Error, ErrorKind, Refused, Result, Sink};

type DetailsOf<T> = <<T as Attachable>::CompletionQueue as RawPollable>::Details;

/// What every fabric's async queues have in common: receiving, and reaching the queue inside.
///
/// All methods take `&self`, so tasks can share one in an `Arc`. Dropping it never waits: the queue is
/// destroyed on the blocking pool, and its memory is released after that.
pub struct AsyncQueue<T: Attachable> {
    /// The queue is taken only when this value ends.
    mailbox: Arc<Mailbox<DetailsOf<T>, Option<T>>>,
    id: ConnectionId,
    driver: Driver<T::CompletionQueue>,
}

impl<T: Attachable> AsyncQueue<T> {
    #[doc(hidden)]
    pub fn attach(driver: &Driver<T::CompletionQueue>, queue: T) -> Result<Self> {
        let (id, desk) = (queue.raw_id(), Desk::new(queue.raw_send_depth()));
        let is_drivers = queue.raw_completes_on(driver.as_ref());
        let mailbox = Arc::new(Mutex::new(State { desk, queue: Some(queue) }));
        let mut attached = Self { mailbox, id: ConnectionId::NONE, driver: driver.clone() };
        if !is_drivers {
            return Err(Error::invalid(
                "attach",
                "the queue completes on another completion queue",
            )
            .with_cure("build it from the driver, for both sends and receives"));
        }
        if T::IS_SOLE {
            driver.ask(Errand::Sole(id));
        }
        driver.attach(id, attached.mailbox.clone())?;
        attached.id = id;
        Ok(attached)
    }

    /// The queue's own id.
    pub fn id(&self) -> ConnectionId {
        self.id
    }

    /// Its driver.
    pub fn driver(&self) -> &Driver<T::CompletionQueue> {
        &self.driver
    }

    /// Lends the queue inside, for its descriptor, limits or raw handle. The driver and this queue's
    /// futures wait meanwhile, so `borrower` must be quick and must not use them.
    ///
    /// A request posted here completes through [`next_message`](Self::next_message). Its tag should be
    /// below 2<sup>62</sup>.
    pub fn with<R>(&self, borrower: impl FnOnce(&mut T) -> R) -> R {
        let result =
            borrower(lock(&self.mailbox).queue.as_mut().expect("it is open until it ends"));
        self.driver.0.alarm.ring();
        result
    }

    /// Posts `sink` and waits for a message. Messages are given in the order that they completed, so
    /// with several receives posted it may be in an earlier one's memory.
    ///
    /// # Cancel safety
    ///
    /// No message is lost. A cancelled call leaves its receive posted, and the next call uses that and
    /// drops its own `sink`, so calling it in a `select!` loop does not pile receives up.
    pub async fn recv<S: Sink>(&self, sink: S) -> Received<DetailsOf<T>> {
        if self.take_spare_receive() {
            drop(sink);
        } else {
            self.post_recv(sink).await.map_err(widen)?;
        }
        NextMessage::new(&*self.mailbox, true).await
    }

    fn take_spare_receive(&self) -> bool {
        let spare = &mut lock(&self.mailbox).desk.spare_receives;
        std::mem::replace(spare, spare.saturating_sub(1)) > 0
    }

    /// Posts `sink` when there is room, for [`next_message`](Self::next_message) to give back filled.
    ///
    /// # Cancel safety
    ///
    /// Unless the future has finished, nothing was posted.
    #[inline]
    pub fn post_recv<S: Sink>(
        &self,
        sink: S,
    ) -> impl Future<Output = Result<(), Refused<S>>> + Send {
        let post = |queue: &mut T, sink, _| queue.raw_post_recv(sink, 0);
        Post::<_, _, _, _, RECEIVE>::new(self, sink, post, |_, _| ())
    }

    /// Waits for the next message, or notice of a peer's write, without posting a receive. A failed
    /// receive gives its error and its memory.
    ///
    /// At most 65,536 notices that use no receive are kept unread. One error then reports the loss.
    ///
    /// # Cancel safety
    ///
    /// A message is taken only in the poll that ends the future, so none is lost.
    #[inline]
    pub fn next_message(&self) -> impl Future<Output = Received<DetailsOf<T>>> + Send {
        NextMessage::new(&*self.mailbox, false)
    }

    /// Posts to the send queue when there is room.
    #[doc(hidden)]
    #[inline(always)]
    pub fn post<S: Send>(
        &self,
        operand: S,
        post: impl FnMut(&mut T, S, u64) -> Result<(), Refused<S>> + Send,
    ) -> impl Future<Output = Result<InFlight<'_, T::CompletionQueue, S>, Refused<S>>> + Send {
        Post::<_, _, _, _, REQUEST>::new(self, operand, post, |mailbox, ticket| {
            InFlight::new(Claim::new(mailbox, ticket))
        })
    }

    /// Posts a receive that only certain messages match, and waits for that very one.
    #[doc(hidden)]
    pub async fn recv_matching<S: Sink>(
        &self,
        sink: S,
        post: impl FnMut(&mut T, S, u64) -> Result<(), Refused<S>>,
    ) -> Received<DetailsOf<T>> {
        let posted = Post::<_, _, _, _, MATCHING>::new(self, sink, post, Claim::new);
        let mut claim = posted.await.map_err(widen)?;
        let completion = poll_fn(|cx| claim.poll(cx)).await;
        received(completion.map_err(|error| Refused::new(error, None))?)
    }

    #[doc(hidden)]
    pub async fn close(self) -> Result<Vec<Completion<DetailsOf<T>>>> {
        lock(&self.mailbox).desk.is_closing = true;
        // Destroying a queue may purge the messages that have come for it.
        self.driver.drain().await?;
        let queue = lock(&self.mailbox).queue.take();
        let driver = self.driver.clone();
        // The driver must outlive the call, even if this future does not.
        unblock(move || (queue.map_or(Ok(()), T::raw_close), drop(driver)).0).await?;
        self.driver.drain().await?;
        let messages = std::mem::take(&mut lock(&self.mailbox).desk.messages);
        Ok(messages.into())
    }
}

fn widen<S: Sink>(refused: Refused<S>) -> Refused<crate::Payload> {
    let (error, sink) = refused.into_parts();
    Refused::new(error, sink.map(Into::into))
}

impl<T: Attachable> Drop for AsyncQueue<T> {
    fn drop(&mut self) {
        let mut state = lock(&self.mailbox);
        let (queue, unread) = (state.queue.take(), std::mem::take(&mut state.desk.messages));
        drop(state);
        drop(unread);
        if self.id != ConnectionId::NONE {
            self.driver.detach(self.id);
        }
        if let Some(queue) = queue {
            self.driver.0.janitor.hand_over(Box::new(move || drop(queue)));
        }
    }
}

impl<T: Attachable> fmt::Debug for AsyncQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncQueue").field(&self.id).finish()
    }
}

/// Takes a ticket, and room in the send queue.
const REQUEST: u8 = 0;
/// Takes neither.
const RECEIVE: u8 = 1;
/// Takes a ticket.
const MATCHING: u8 = 2;

/// Calls `post` when its turn has come, and then `finish` with the ticket.
struct Post<'a, T: Attachable, S, F, G, const KIND: u8> {
    queue: &'a AsyncQueue<T>,
    place: Place<'a, DetailsOf<T>>,
    operand: Option<S>,
    post: F,
    finish: G,
}

// No field is ever pinned.
impl<T: Attachable, S, F, G, const KIND: u8> Unpin for Post<'_, T, S, F, G, KIND> {}

impl<'a, T: Attachable, S, F, G, const KIND: u8> Post<'a, T, S, F, G, KIND> {
    const TURN: Turn = if KIND == REQUEST { Turn::Send } else { Turn::PostReceive };

    #[inline(always)]
    fn new<R>(queue: &'a AsyncQueue<T>, operand: S, post: F, finish: G) -> Self
    where
        F: FnMut(&mut T, S, u64) -> Result<(), Refused<S>>,
        G: Fn(&'a Mailbox<DetailsOf<T>>, usize) -> R,
    {
        let place = Place::new(&*queue.mailbox, Self::TURN);
        Self { queue, place, operand: Some(operand), post, finish }
    }

    #[inline(always)]
    fn record(desk: &mut Desk<DetailsOf<T>>, ticket: Ticket<DetailsOf<T>>) {
        desk.room -= usize::from(KIND == REQUEST);
        if KIND != RECEIVE {
            desk.issue(ticket);
        }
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
        let Self { queue: owner, place, operand: held, post, finish } = self.get_mut();
        let mut state = lock(&owner.mailbox);
        let State { desk, queue } = &mut *state;
        if let Some(error) = &desk.failure {
            return Poll::Ready(Err(Refused::new(error.clone(), held.take())));
        }
        let line = desk.line(Self::TURN);
        if !(line.is_empty() || line.is_next(place.number)) || (KIND == REQUEST && desk.room == 0) {
            desk.line(Self::TURN).wait(&mut place.number, cx.waker());
            return Poll::Pending;
        }
        let (Some(queue), Some(operand)) = (queue, held.take()) else {
            return Poll::Ready(Err(Refused::new(finished(), None)));
        };
        let ticket = desk.next_ticket();
        let Err(refused) = post(queue, operand, tag_of(ticket)) else {
            Self::record(desk, Ticket::Pending(None));
            drop(state);
            place.leave();
            owner.driver.0.alarm.ring();
            return Poll::Ready(Ok(finish(&*owner.mailbox, ticket)));
        };
        match refused.into_parts() {
            (error, Some(operand)) if error.kind() == ErrorKind::QueueFull => {
                *held = Some(operand);
                if KIND != REQUEST {
                    desk.line(Self::TURN).wait(&mut place.number, cx.waker());
                }
                drop(state);
                // The provider is not ready, perhaps only for this peer, so others may go first.
                if KIND == REQUEST {
                    place.leave();
                }
                owner.driver.ask(Errand::Retry(cx.waker().clone()));
                Poll::Pending
            }
            (error, operand) => {
                // A request that the device may hold still yields a completion.
                if operand.is_none() {
                    Self::record(desk, Ticket::Abandoned);
                }
                Poll::Ready(Err(Refused::new(error, operand)))
            }
        }
    }
}

#[cold]
fn finished() -> Error {
    Error::invalid("post", "the future has finished already")
}
