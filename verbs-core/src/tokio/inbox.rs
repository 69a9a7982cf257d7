//! Taking messages in the order that they came.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::mailbox::{Desk, MAX_NOTICES, Mailbox, Turn};
use super::{Driver, Pollable};
use crate::completion::Details;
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
        let mailbox = Arc::new(Mailbox::new(Desk::new(0)));
        driver.attach(sender, mailbox.clone())?;
        Ok(Self { mailbox, sender, driver: driver.clone() })
    }

    /// Waits for the sender's next message.
    ///
    /// # Cancel safety
    ///
    /// A message is taken only in the poll that ends the future, so none is lost.
    pub fn next_message(&self) -> impl Future<Output = Received<Q::Details>> + Send {
        NextMessage::new(&self.mailbox)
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

pub(super) fn received<D: Details>(completion: Completion<D>) -> Received<D> {
    match completion.result() {
        Ok(()) => Ok(completion),
        Err(error) => Err(Refused::new(error, Some(completion.into_payload()))),
    }
}

pub(super) struct NextMessage<'a, D: Details> {
    mailbox: &'a Mailbox<D>,
    /// Its number in the line, or zero.
    place: u64,
    /// Whether it may use up a spare receive, having posted none of its own.
    takes_spare: bool,
}

impl<'a, D: Details> NextMessage<'a, D> {
    #[inline(always)]
    pub fn new(mailbox: &'a Mailbox<D>) -> Self {
        Self { mailbox, place: 0, takes_spare: true }
    }

    /// For a caller that has posted a receive, which is spare unless it gets a message.
    pub async fn after_posting(mailbox: &'a Mailbox<D>) -> Received<D> {
        struct Spare<'a, D: Details>(&'a Mailbox<D>);

        impl<D: Details> Drop for Spare<'_, D> {
            fn drop(&mut self) {
                let mut desk = self.0.lock();
                desk.spare_receives += 1;
                desk.review(Turn::Message);
            }
        }

        let spare = Spare(mailbox);
        let received = Self { mailbox, place: 0, takes_spare: false }.await;
        if !received.as_ref().is_err_and(|refused| refused.error().call() == MISSED) {
            std::mem::forget(spare);
        }
        received
    }

    /// Gives nothing if the oldest message is a success, and the caller's to take.
    #[cold]
    #[inline(never)]
    fn hindrance(
        &mut self,
        desk: &mut Desk<D>,
        cx: &Context<'_>,
    ) -> Option<Poll<Refused<Payload>>> {
        let is_next = desk.line(Turn::Message).is_next(self.place);
        let hindrance = if is_next && desk.missed > 0 {
            Some(Poll::Ready(Refused::new(missed(std::mem::take(&mut desk.missed)), None)))
        } else if is_next && let Some(outcome) = desk.messages.front().map(Completion::result) {
            desk.spare_receives = desk.spare_receives.saturating_sub(self.takes_spare.into());
            outcome.err().map(|error| {
                let payload = desk.messages.pop_front().map(Completion::into_payload);
                Poll::Ready(Refused::new(error, payload))
            })
        } else if is_next && let Some(error) = &desk.failure {
            Some(Poll::Ready(Refused::new(error.clone(), None)))
        } else {
            desk.wait(Turn::Message, &mut self.place, cx.waker());
            Some(Poll::Pending)
        };
        if !matches!(hindrance, Some(Poll::Pending)) {
            // The next in line has its look once the caller has taken the message and let go.
            let next = desk.line(Turn::Message).leave(std::mem::take(&mut self.place));
            let has_news =
                desk.messages.len() > hindrance.is_none().into() || desk.failure.is_some();
            next.filter(|_| has_news).into_iter().for_each(Waker::wake);
        }
        desk.review(Turn::Message);
        hindrance
    }
}

const MISSED: &str = "next_message";

fn missed(count: u64) -> Error {
    let cause = format!("{count} notices of remote writes were lost, as {MAX_NOTICES} were unread");
    Error::new(ErrorKind::Exhausted, MISSED, cause)
}

impl<D: Details> Future for NextMessage<'_, D> {
    type Output = Received<D>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let mut desk = this.mailbox.lock();
        if (desk.is_hindered(Turn::Message)
            || !desk.messages.front().is_some_and(Completion::is_ok))
            && let Some(hindrance) = this.hindrance(&mut desk, cx)
        {
            return hindrance.map(Err);
        }
        desk.messages.pop_front().map_or(Poll::Pending, |message| Poll::Ready(Ok(message)))
    }
}

impl<D: Details> Drop for NextMessage<'_, D> {
    #[inline(always)]
    fn drop(&mut self) {
        self.mailbox.leave(Turn::Message, &mut self.place);
    }
}
