//! What one queue's futures share with the driver.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::task::Waker;

use super::line::Line;
use crate::completion::Details;
use crate::util::lock;
use crate::{Completion, Error, Operation};

/// The most notices of remote writes that wait unread. They hold no buffer, so nothing else would
/// bound what a peer can make this side keep.
pub(super) const MAX_NOTICES: usize = 65_536;

/// The high half of every tag that names a ticket. The low half is the ticket's index.
const TICKET: u64 = 0x71c4_e75e << 32;

/// One lock covers the queue and its futures, so a post takes no other.
pub(super) type Mailbox<D, T = dyn Send> = Mutex<State<D, T>>;

pub(super) struct State<D, T: ?Sized> {
    pub desk: Desk<D>,
    pub queue: T,
}

pub(super) enum Ticket<D> {
    /// Links to the next free one.
    Free(usize),
    Pending(Option<Waker>),
    Done(Completion<D>),
    /// Its future is gone, and the device may still have its memory.
    Abandoned,
}

/// What a task can wait in line for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    Send,
    PostReceive,
    Message,
}

pub(super) struct Desk<D> {
    pub tickets: Vec<Ticket<D>>,
    first_free: usize,
    /// How many more requests the send queue takes.
    pub room: usize,
    lines: [Line; 3],
    /// Completions that no ticket waits for, oldest first.
    pub messages: VecDeque<Completion<D>>,
    /// Notices that were discarded since the reader was last told.
    pub missed: u64,
    /// Receives that a cancelled `recv` left posted.
    pub spare_receives: usize,
    /// Abandoned requests are kept too, for `close` to give back.
    pub is_closing: bool,
    /// Why the driver has stopped.
    pub failure: Option<Error>,
}

/// What the driver does once it has let go of a mailbox, since both may run a user's code.
pub(super) struct Afterwards<D> {
    pub wakers: Vec<Waker>,
    pub litter: Vec<Completion<D>>,
}

impl<D> Afterwards<D> {
    #[inline]
    pub fn carry_out(&mut self) {
        self.litter.clear();
        self.wakers.drain(..).for_each(Waker::wake);
    }
}

#[inline(always)]
pub(super) fn tag_of(ticket: usize) -> u64 {
    TICKET | ticket as u64
}

/// The ticket that a completion's tag names, if it is shaped like one.
#[inline(always)]
pub(super) fn ticket_of<D>(completion: &Completion<D>) -> Option<usize> {
    (completion.tag >> 32 == TICKET >> 32).then_some(completion.tag as u32 as usize)
}

#[inline(always)]
pub(super) fn is_incoming<D>(completion: &Completion<D>) -> bool {
    matches!(completion.operation, Operation::Receive | Operation::RemoteWrite)
}

impl<D: Details> Desk<D> {
    pub fn new(room: usize) -> Self {
        Self {
            tickets: Vec::new(),
            first_free: 0,
            room,
            lines: Default::default(),
            messages: VecDeque::new(),
            missed: 0,
            spare_receives: 0,
            is_closing: false,
            failure: None,
        }
    }

    #[inline(always)]
    pub fn line(&mut self, turn: Turn) -> &mut Line {
        &mut self.lines[turn as usize]
    }

    /// The ticket that `issue` will give.
    #[inline(always)]
    pub fn next_ticket(&self) -> usize {
        self.first_free
    }

    #[inline(always)]
    pub fn issue(&mut self, state: Ticket<D>) {
        match self.tickets.get_mut(self.first_free) {
            Some(ticket @ &mut Ticket::Free(next)) => {
                // A free ticket holds nothing, which the compiler cannot see.
                std::mem::forget(std::mem::replace(ticket, state));
                self.first_free = next;
            }
            _ => {
                self.tickets.push(state);
                self.first_free = self.tickets.len();
            }
        }
    }

    /// Frees a ticket, and gives what it held.
    #[inline(always)]
    pub fn redeem(&mut self, ticket: usize) -> Ticket<D> {
        let next = std::mem::replace(&mut self.first_free, ticket);
        std::mem::replace(&mut self.tickets[ticket], Ticket::Free(next))
    }

    #[inline(always)]
    pub fn deliver(&mut self, completion: Completion<D>, afterwards: &mut Afterwards<D>) {
        let Some(index) = ticket_of(&completion) else {
            return self.keep(completion, afterwards);
        };
        let Some(ticket @ Ticket::Pending(_)) = self.tickets.get_mut(index) else {
            return self.deliver_unclaimed(index, completion, afterwards);
        };
        self.room += usize::from(completion.operation != Operation::Receive);
        let waiting =
            std::mem::ManuallyDrop::new(std::mem::replace(ticket, Ticket::Done(completion)));
        if let Ticket::Pending(Some(_)) = &*waiting
            && let Ticket::Pending(waker) = std::mem::ManuallyDrop::into_inner(waiting)
        {
            afterwards.wakers.extend(waker);
        }
    }

    #[inline(never)]
    fn deliver_unclaimed(
        &mut self,
        ticket: usize,
        completion: Completion<D>,
        afterwards: &mut Afterwards<D>,
    ) {
        if matches!(self.tickets.get(ticket), Some(Ticket::Abandoned)) {
            self.redeem(ticket);
            if !is_incoming(&completion) {
                self.room += 1;
                if !self.is_closing {
                    return afterwards.litter.push(completion);
                }
            }
        }
        self.keep(completion, afterwards);
    }

    #[inline(always)]
    fn keep(&mut self, completion: Completion<D>, afterwards: &mut Afterwards<D>) {
        if self.messages.len() >= MAX_NOTICES && completion.operation == Operation::RemoteWrite {
            self.missed += 1;
            afterwards.litter.push(completion);
        } else {
            self.messages.push_back(completion);
        }
    }

    /// Wakes those whom the deliveries so far let go on.
    #[inline]
    pub fn rouse(&mut self, afterwards: &mut Afterwards<D>) {
        if self.room > 0 {
            afterwards.wakers.extend(self.line(Turn::Send).head());
        }
        if !self.messages.is_empty() {
            afterwards.wakers.extend(self.line(Turn::Message).head());
        }
    }

    pub fn fail(&mut self, error: &Error, afterwards: &mut Afterwards<D>) {
        self.failure.get_or_insert_with(|| error.clone());
        afterwards.wakers.extend(self.lines.iter().filter_map(Line::head));
        for ticket in &mut self.tickets {
            if let Ticket::Pending(waker) = ticket {
                afterwards.wakers.extend(waker.take());
            }
        }
    }
}

/// A future's place in a line, which it gives up when dropped.
pub(super) struct Place<'a, D: Details> {
    mailbox: &'a Mailbox<D>,
    turn: Turn,
    pub number: Option<u64>,
}

impl<'a, D: Details> Place<'a, D> {
    #[inline]
    pub fn new(mailbox: &'a Mailbox<D>, turn: Turn) -> Self {
        Self { mailbox, turn, number: None }
    }

    #[inline]
    pub fn leave(&mut self) {
        if let Some(number) = self.number.take() {
            self.hand_on(number);
        }
    }

    #[inline(never)]
    fn hand_on(&self, number: u64) {
        let mut state = lock(self.mailbox);
        let desk = &mut state.desk;
        let can_go_on = match self.turn {
            Turn::Send => desk.room > 0,
            Turn::PostReceive => true,
            Turn::Message => !desk.messages.is_empty(),
        };
        let next = desk.line(self.turn).leave(number);
        let next = next.filter(|_| can_go_on || desk.failure.is_some());
        drop(state);
        next.into_iter().for_each(Waker::wake);
    }
}

impl<D: Details> Drop for Place<'_, D> {
    #[inline]
    fn drop(&mut self) {
        self.leave();
    }
}
