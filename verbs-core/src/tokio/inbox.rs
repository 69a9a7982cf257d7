//! Taking messages in the order that they came.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use super::mailbox::{Desk, MAX_NOTICES, Mailbox, Place, State, Turn};
use super::{Driver, Pollable};
use crate::completion::Details;
use crate::util::lock;
use crate::{Completion, ConnectionId, Error, ErrorKind, Payload, Refused, Result};

/// A message, or why a receive failed, with its memory.
pub(super) type Received<D> = Result<Completion<D>, Refused<Payload>>;

/// The messages of one sender, from [`Driver::inbox`].
///
/// They arrive in receives that the shared queue keeps posted. Unread ones are released on drop.
pub struct Inbox<Q: Pollable> {
    mailbox: Arc<Mailbox<Q::Details>>,
    sender: ConnectionId,
    driver: Driver<Q>,
}

impl<Q: Pollable> Inbox<Q> {
    pub(super) fn open(driver: &Driver<Q>, sender: ConnectionId) -> Result<Self> {
        let mailbox = Arc::new(Mutex::new(State { desk: Desk::new(0), queue: () }));
        driver.attach(sender, mailbox.clone())?;
        Ok(Self { mailbox, sender, driver: driver.clone() })
    }

    /// Waits for the sender's next message.
    ///
    /// # Cancel safety
    ///
    /// A message is taken only in the poll that ends the future, so none is lost.
    pub fn next_message(&self) -> impl Future<Output = Received<Q::Details>> + Send {
        NextMessage::new(&*self.mailbox, false)
    }
}

impl<Q: Pollable> Drop for Inbox<Q> {
    fn drop(&mut self) {
        self.driver.detach(self.sender);
    }
}

impl<Q: Pollable> fmt::Debug for Inbox<Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Inbox").field(&self.sender).finish()
    }
}

pub(super) struct NextMessage<'a, D: Details> {
    mailbox: &'a Mailbox<D>,
    place: Place<'a, D>,
    /// A receive was posted for it, which is spare if it is cancelled.
    has_receive: bool,
}

impl<'a, D: Details> NextMessage<'a, D> {
    #[inline]
    pub fn new(mailbox: &'a Mailbox<D>, has_receive: bool) -> Self {
        Self { mailbox, place: Place::new(mailbox, Turn::Message), has_receive }
    }
}

#[inline(always)]
pub(super) fn received<D: Details>(completion: Completion<D>) -> Received<D> {
    #[cold]
    fn failed<D: Details>(completion: Completion<D>) -> Received<D> {
        match completion.result() {
            Ok(()) => Ok(completion),
            Err(error) => Err(Refused::new(error, Some(completion.into_payload()))),
        }
    }
    if completion.is_ok() { Ok(completion) } else { failed(completion) }
}

#[cold]
fn missed(count: u64) -> Error {
    let cause = format!("{count} notices of remote writes were lost, as {MAX_NOTICES} were unread");
    Error::new(ErrorKind::Exhausted, "recv", cause)
}

impl<D: Details> Future for NextMessage<'_, D> {
    type Output = Received<D>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let mut state = lock(this.mailbox);
        let desk = &mut state.desk;
        if desk.line(Turn::Message).is_next(this.place.number) {
            if desk.missed > 0 {
                return Poll::Ready(Err(Refused::new(
                    missed(std::mem::take(&mut desk.missed)),
                    None,
                )));
            } else if let Some(message) = desk.messages.pop_front() {
                if !std::mem::take(&mut this.has_receive) {
                    desk.spare_receives = desk.spare_receives.saturating_sub(1);
                }
                drop(state);
                this.place.leave();
                return Poll::Ready(received(message));
            } else if let Some(error) = &desk.failure {
                return Poll::Ready(Err(Refused::new(error.clone(), None)));
            }
        }
        desk.line(Turn::Message).wait(&mut this.place.number, cx.waker());
        Poll::Pending
    }
}

impl<D: Details> Drop for NextMessage<'_, D> {
    #[inline]
    fn drop(&mut self) {
        if self.has_receive {
            lock(self.mailbox).desk.spare_receives += 1;
        }
    }
}
