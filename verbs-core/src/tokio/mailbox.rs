//! What one queue's futures share with the driver.

use std::task::Waker;

use super::fifo::Fifo;
use super::glue::Batch;
use super::latch::Latch;
use super::line::Line;
use crate::completion::Details;
use crate::util::unlikely;
use crate::{Buffer, Completion, ConnectionId, Error, Operation};

/// The most notices of remote writes that wait unread. They hold no buffer, so nothing else would
/// bound what a peer can make this side keep.
pub(super) const MAX_NOTICES: usize = 65_536;

/// The high half of every tag that names a ticket. The low half is the ticket's index.
const TICKET: u64 = 0x71c4_e75e << 32;

/// Its lock also covers the queue, so a post takes no other.
pub(super) type Mailbox<D> = Latch<Desk<D>>;

pub(super) enum Ticket {
    /// Links to the next free one.
    Free(usize),
    Pending,
    Awaited(Waker),
    /// The usual end: success, with one buffer.
    Returned(Buffer),
    /// Any other end, which is among the desk's `results`.
    Done,
    /// Its future is gone, and the device may still have its memory.
    Abandoned,
}

impl Ticket {
    /// Replaces a ticket that holds nothing to drop, without the code for dropping it.
    #[inline(always)]
    fn overwrite(&mut self, with: Self) {
        std::mem::forget(std::mem::replace(self, with));
    }

    /// Whether it is now `Pending`, with any waker moved to `wakers`. That never grows the list.
    #[inline(always)]
    fn stop_waiting(&mut self, wakers: &mut Vec<Waker>) -> bool {
        if let Self::Pending = self {
            return true;
        }
        unlikely();
        let can_wake = matches!(self, Self::Awaited(_)) && wakers.len() != wakers.capacity();
        if can_wake && let Self::Awaited(waker) = std::mem::replace(self, Self::Pending) {
            wakers.push(waker);
        }
        can_wake
    }
}

/// What a task can wait in line for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    Send,
    PostReceive,
    Message,
}

pub(super) struct Desk<D> {
    pub tickets: Vec<Ticket>,
    /// By ticket. They are kept apart so that tickets stay small.
    pub results: Vec<Option<Completion<D>>>,
    first_free: usize,
    /// How many more requests the send queue takes.
    pub room: usize,
    lines: [Line; 3],
    /// For each line, whether a newcomer needs a closer look: it has a queue, or there is bad news.
    hindered: [bool; 3],
    /// Completions that no ticket waits for, oldest first.
    pub messages: Fifo<Completion<D>>,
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

impl<D> Default for Afterwards<D> {
    fn default() -> Self {
        Self { wakers: Vec::new(), litter: Vec::new() }
    }
}

impl<D> Afterwards<D> {
    #[inline]
    pub fn carry_out(&mut self) {
        if !self.litter.is_empty() {
            self.litter.clear();
        }
        // Oldest first, without the cost of a `Drain`.
        self.wakers.reverse();
        while let Some(waker) = self.wakers.pop() {
            waker.wake();
        }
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
            results: Vec::new(),
            first_free: 0,
            room,
            lines: Default::default(),
            hindered: [false; 3],
            messages: Fifo::with_capacity(0),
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

    #[inline(always)]
    pub fn is_hindered(&self, turn: Turn) -> bool {
        self.hindered[turn as usize]
    }

    pub fn review(&mut self, turn: Turn) {
        self.hindered[turn as usize] = !self.line(turn).is_empty()
            || self.failure.is_some()
            || (turn == Turn::Message && (self.missed > 0 || self.spare_receives > 0));
    }

    /// The ticket that `issue` will give.
    #[inline(always)]
    pub fn next_ticket(&self) -> usize {
        self.first_free
    }

    #[inline(always)]
    pub fn issue(&mut self, state: Ticket) {
        if let Some(ticket @ &mut Ticket::Free(next)) = self.tickets.get_mut(self.first_free) {
            ticket.overwrite(state);
            self.first_free = next;
        } else {
            self.issue_new(matches!(state, Ticket::Abandoned));
            std::mem::forget(state);
        }
    }

    #[cold]
    #[inline(never)]
    fn issue_new(&mut self, is_abandoned: bool) {
        self.tickets.push(if is_abandoned { Ticket::Abandoned } else { Ticket::Pending });
        self.results.push(None);
        self.first_free = self.tickets.len();
    }

    /// Frees a ticket, and gives the completion of one that is `Done`.
    pub fn redeem(&mut self, ticket: usize) -> Option<Completion<D>> {
        self.tickets[ticket] = Ticket::Free(std::mem::replace(&mut self.first_free, ticket));
        self.results[ticket].take()
    }

    /// Like `redeem`, if the ticket is `Returned`.
    #[inline(always)]
    pub fn redeem_buffer(&mut self, index: usize) -> Option<Buffer> {
        let ticket = self.tickets.get_mut(index)?;
        let Ticket::Returned(buffer) = ticket else { return None };
        // SAFETY: the original is forgotten at once, so the copy is the buffer's only owner.
        let buffer = unsafe { std::ptr::read(buffer) };
        ticket.overwrite(Ticket::Free(std::mem::replace(&mut self.first_free, index)));
        Some(buffer)
    }

    /// The fast path: delivers plain completions while they are `owner`'s. Gives `true` if it stopped
    /// because the last message is not from `sender`, and so may belong elsewhere.
    #[inline(never)]
    pub fn deliver_run(
        &mut self,
        completions: &mut impl Batch<D>,
        sender: ConnectionId,
        owner: ConnectionId,
        wakers: &mut Vec<Waker>,
    ) -> bool {
        enum Place<'a, D> {
            Messages(&'a mut Fifo<Completion<D>>),
            Ticket(&'a mut Ticket),
        }

        self.messages.rewind();
        let (tickets, messages) = (&mut self.tickets[..], &mut self.messages);
        completions.in_registers(
            #[inline(always)]
            |completions| loop {
                let (tickets, messages, wakers) = (&mut *tickets, &mut *messages, &mut *wakers);
                let is_foreign = completions.next_plain_if(
                    #[inline(always)]
                    move |its_owner, tag, is_receive| match is_receive {
                        _ if its_owner != owner => None,
                        true if tag != 0 || !messages.has_room() => None,
                        true => Some(Place::Messages(messages)),
                        false => {
                            let ticket = tickets.get_mut((tag ^ TICKET) as usize)?;
                            ticket.stop_waiting(wakers).then_some(Place::Ticket(ticket))
                        }
                    },
                    #[inline(always)]
                    |place, completion| match place {
                        Place::Messages(messages) => {
                            (completion.connection != sender, messages.push(completion)).0
                        }
                        Place::Ticket(ticket) => {
                            if let Some(buffer) = completion.into_buffer() {
                                ticket.overwrite(Ticket::Returned(buffer));
                            }
                            self.room += 1;
                            false
                        }
                    },
                );
                if is_foreign != Some(false) {
                    return is_foreign.is_some();
                }
            },
        )
    }

    #[inline(never)]
    pub fn deliver(&mut self, completion: Completion<D>, afterwards: &mut Afterwards<D>) {
        let is_request = !is_incoming(&completion);
        let ticket = ticket_of(&completion).and_then(|it| Some((it, self.tickets.get_mut(it)?)));
        match ticket {
            Some((index, ticket @ (Ticket::Pending | Ticket::Awaited(_)))) => {
                self.room += usize::from(is_request);
                self.results[index] = Some(completion);
                if let Ticket::Awaited(waker) = std::mem::replace(ticket, Ticket::Done) {
                    afterwards.wakers.push(waker);
                }
                return;
            }
            Some((index, Ticket::Abandoned)) => {
                drop(self.redeem(index));
                self.room += usize::from(is_request);
                if is_request && !self.is_closing {
                    return afterwards.litter.push(completion);
                }
            }
            _ => {}
        }
        if self.messages.len() >= MAX_NOTICES && completion.operation == Operation::RemoteWrite {
            self.missed += 1;
            self.review(Turn::Message);
            afterwards.litter.push(completion);
        } else {
            self.messages.push(completion);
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
        self.hindered = [true; 3];
        for ticket in self.tickets.iter_mut().filter(|ticket| matches!(ticket, Ticket::Awaited(_)))
        {
            if let Ticket::Awaited(waker) = std::mem::replace(ticket, Ticket::Pending) {
                afterwards.wakers.push(waker);
            }
        }
    }
}
