//! From a completion to its mailbox.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use tokio::sync::oneshot;

use super::completion_queue::Consumer;
use super::glue::Batch;
use super::mailbox::{Afterwards, MAX_NOTICES, Mailbox, is_incoming, ticket_of};
use crate::completion::Details;
use crate::util::lock;
use crate::{Completion, ConnectionId, Demux, Error, Operation};

/// What other tasks ask of a driver.
pub(super) enum Errand<D> {
    Attach(ConnectionId, Arc<Mailbox<D>>),
    Detach(ConnectionId),
    /// The queue that gets the notices of remote writes which no inbox does.
    Sole(ConnectionId),
    /// Wake this after the next batch, or after a pause.
    Retry(Waker),
    /// Answer when all that is in the completion queue has been delivered.
    Drain(oneshot::Sender<()>),
}

pub(super) struct Errands<D> {
    is_waiting: AtomicBool,
    list: Mutex<Vec<Errand<D>>>,
}

impl<D> Errands<D> {
    pub fn push(&self, errand: Errand<D>) {
        let mut list = lock(&self.list);
        list.push(errand);
        self.is_waiting.store(true, Ordering::Release);
    }
}

pub(super) struct Router<D> {
    pub errands: Arc<Errands<D>>,
    /// Swapped with the errands' list, so that neither allocates once warm.
    taken: Vec<Errand<D>>,
    mailboxes: Demux<Arc<Mailbox<D>>>,
    sole: ConnectionId,
    /// A sender that has no inbox, and the queue that had its last message.
    last_sender: [ConnectionId; 2],
    /// Messages that came for a queue before it was attached.
    pub early: Vec<Completion<D>>,
    pub retries: Vec<Waker>,
    pub drains: Vec<oneshot::Sender<()>>,
    afterwards: Afterwards<D>,
}

/// The mailboxes that a completion may go to, in order of preference: a message's sender may have an
/// inbox of its own.
#[inline(always)]
fn address<D>(completion: &Completion<D>) -> [ConnectionId; 2] {
    let Completion { owner, connection, .. } = *completion;
    let is_senders =
        owner != connection && is_incoming(completion) && ticket_of(completion).is_none();
    [if is_senders { connection } else { owner }, owner]
}

impl<D: Details> Router<D> {
    pub fn new() -> Self {
        Self {
            errands: Arc::new(Errands { is_waiting: false.into(), list: Mutex::default() }),
            taken: Vec::new(),
            mailboxes: Demux::new(),
            sole: ConnectionId::NONE,
            last_sender: [ConnectionId::NONE; 2],
            early: Vec::new(),
            retries: Vec::new(),
            drains: Vec::new(),
            afterwards: Afterwards::default(),
        }
    }

    #[inline]
    pub fn run_errands(&mut self) {
        if self.errands.is_waiting.load(Ordering::Acquire) {
            self.run_waiting_errands();
        }
    }

    #[inline(never)]
    fn run_waiting_errands(&mut self) {
        let mut taken = std::mem::take(&mut self.taken);
        let mut list = lock(&self.errands.list);
        self.errands.is_waiting.store(false, Ordering::Relaxed);
        std::mem::swap(&mut *list, &mut taken);
        drop(list);
        for errand in taken.drain(..) {
            match errand {
                Errand::Attach(id, mailbox) => self.attach(id, mailbox),
                Errand::Detach(id) => drop(self.mailboxes.remove(id)),
                Errand::Sole(id) => self.sole = id,
                Errand::Retry(waker) => self.retries.push(waker),
                Errand::Drain(answer) => self.drains.push(answer),
            }
        }
        self.taken = taken;
    }

    fn attach(&mut self, id: ConnectionId, mailbox: Arc<Mailbox<D>>) {
        let (mut desk, is_sole) = (mailbox.lock(), id == self.sole);
        let early = self.early.extract_if(.., |early| is_sole || address(early).contains(&id));
        early.for_each(|message| desk.messages.push(message));
        self.last_sender = [ConnectionId::NONE; 2];
        desk.rouse(&mut self.afterwards);
        drop(desk);
        self.mailboxes.insert(id, mailbox);
    }

    /// Releases the early messages of queues that went without ever being attached.
    pub fn purge(&mut self) {
        self.early.retain(|early| early.owner.is_open());
    }

    /// Takes any completion to its mailbox.
    #[inline(never)]
    fn route(&mut self, completion: Completion<D>) {
        self.run_errands();
        let [preferred, owner] = address(&completion);
        let has_own = preferred != owner && self.mailboxes.get_mut(preferred).is_some();
        if preferred != owner && !has_own {
            self.last_sender = [preferred, owner];
        }
        match self.mailboxes.get_mut(if has_own { preferred } else { owner }) {
            Some(mailbox) => {
                let desk = &mut *mailbox.lock();
                desk.deliver(completion, &mut self.afterwards);
                desk.rouse(&mut self.afterwards);
            }
            None => self.set_aside(completion),
        }
    }

    #[cold]
    fn set_aside(&mut self, completion: Completion<D>) {
        let is_notice = completion.operation == Operation::RemoteWrite;
        if is_notice && let Some(mailbox) = self.mailboxes.get_mut(self.sole) {
            let desk = &mut mailbox.lock();
            desk.deliver(completion, &mut self.afterwards);
            desk.rouse(&mut self.afterwards);
        } else if is_incoming(&completion)
            && (!is_notice || self.early.len() < MAX_NOTICES)
            && completion.owner.is_open()
        {
            self.early.push(completion);
        }
    }

    /// Ends every wait with `error`, once the result has been carried out.
    pub fn fail(&mut self, error: &Error) -> Afterwards<D> {
        self.run_errands();
        for (_, mailbox) in self.mailboxes.iter_mut() {
            mailbox.lock().fail(error, &mut self.afterwards);
        }
        self.afterwards.wakers.append(&mut self.retries);
        std::mem::take(&mut self.afterwards)
    }
}

impl<D: Details> Consumer<D> for Router<D> {
    /// A run of completions for one mailbox shares one look-up, one lock and one wake-up. The count
    /// only says whether there were any.
    #[inline(always)]
    fn consume(&mut self, mut completions: impl Batch<D>) -> usize {
        let mut found = 0;
        loop {
            if let Some(owner) = completions.peek_plain() {
                found = 1;
                // A queue is attached before it posts, so its errand can be seen by now.
                self.run_errands();
                if let Some(mailbox) = self.mailboxes.get_mut(owner) {
                    let (mut desk, wakers) = (mailbox.lock(), &mut self.afterwards.wakers);
                    let [sender, receiver] = self.last_sender;
                    let sender = if receiver == owner { sender } else { owner };
                    if desk.deliver_run(&mut completions, sender, owner, wakers) {
                        let foreign = desk.messages.unpush();
                        desk.rouse(&mut self.afterwards);
                        drop(desk);
                        foreign.into_iter().for_each(|message| self.route(message));
                        continue;
                    }
                    desk.rouse(&mut self.afterwards);
                    if completions.peek_plain().is_some_and(|next| next != owner) {
                        continue;
                    }
                }
            }
            let Some(completion) = completions.next() else { break };
            found = 1;
            self.route(completion);
        }
        self.afterwards.carry_out();
        found
    }
}
