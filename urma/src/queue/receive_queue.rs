//! A receive queue that many jetties share, or that peers address directly.

use std::fmt;
use std::sync::{Arc, OnceLock};

use verbs_core::provider::Connection;

use super::jfr::Jfr;
use super::settings::{ReceiveSettings, receive_setters};
use super::with_fresh_number;
use crate::call::{status, within};
use crate::completion::{Claim, Side};
use crate::{
    Completion, CompletionQueue, CompletionQueueHandle, ConnectionId, Context, Error, ErrorKind,
    JettyDescriptor, JettyGroup, JettyId, Pool, Refused, Result, Sink, TargetKind, TransportMode,
    sys,
};

/// Receives that any number of jetties draw on: a JFR. Clones share it, and any thread may post.
///
/// A message's completion has the [`connection`](verbs_core::Completion::connection) of the jetty that
/// it was sent to, or this queue's own if it was sent here directly. Posted receives outlive the
/// jetties, and come back when the queue is deleted.
#[derive(Clone)]
#[doc(alias = "urma_jfr_t", alias = "JFR")]
pub struct ReceiveQueue {
    /// Dropped first, since the JFR's own deletion would wait for the claim.
    user: Arc<User>,
    pub(super) jfr: Arc<Jfr>,
}

struct User {
    connection: Connection,
    /// Taken once a peer can know the queue's number.
    claim: OnceLock<Claim>,
}

/// The settings of a [`ReceiveQueue`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ReceiveQueueBuilder {
    queue: CompletionQueueHandle,
    mode: TransportMode,
    receive: ReceiveSettings,
    pool: Option<Pool>,
}

impl ReceiveQueueBuilder {
    receive_setters!();

    /// The mode of its jetties and senders. The default is RM.
    pub fn mode(mut self, mode: TransportMode) -> Self {
        self.mode = mode;
        self
    }

    /// Takes a group's token, as the receive queue of its members must.
    pub fn group(self, group: &JettyGroup) -> Self {
        self.token(group.token())
    }

    /// Keeps the queue full of buffers from `pool`, with tag 0: now, and whenever its completion queue
    /// is polled. Give the pool spare buffers for the messages being handled.
    pub fn refill_from(mut self, pool: &Pool) -> Self {
        self.pool = Some(pool.clone());
        self
    }

    /// Creates it.
    #[doc(alias = "urma_create_jfr")]
    pub fn build(&self) -> Result<ReceiveQueue> {
        let config = self.receive.to_raw(&self.queue, self.mode)?;
        let connection = Connection::fresh();
        let jfr = with_fresh_number(|| {
            let mut jfr = Jfr::new(&self.queue, self.mode, config, connection.id())?;
            let number = Side::ReceiveQueue.route(jfr.id().id);
            let Some(route) = self.queue.0.ledger.open_route(number, connection.id(), None)? else {
                return Ok(Err(jfr));
            };
            (jfr.route, jfr.pool) = (route.into(), self.pool.clone());
            Ok(Ok(jfr))
        })?;
        let jfr = Arc::new(jfr.open(&config, connection.id(), true)?);
        if let Some(pool) = &self.pool {
            jfr.refill(pool)?;
            let mut desk = self.queue.0.gate.enter();
            desk.refilled = desk.refilled.iter().cloned().chain([Arc::downgrade(&jfr)]).collect();
            desk.needs_care = true;
        }
        Ok(ReceiveQueue { user: Arc::new(User { connection, claim: OnceLock::new() }), jfr })
    }
}

impl ReceiveQueue {
    /// Creates an empty RM queue for `depth` receives, which complete on `queue`.
    pub fn new(queue: &impl AsRef<CompletionQueueHandle>, depth: u32) -> Result<Self> {
        Self::builder(queue, depth).build()
    }

    /// Starts one for `depth` receives, which complete on `queue`.
    pub fn builder(queue: &impl AsRef<CompletionQueueHandle>, depth: u32) -> ReceiveQueueBuilder {
        let (queue, receive) =
            (queue.as_ref().clone(), ReceiveSettings { depth, ..Default::default() });
        ReceiveQueueBuilder { queue, mode: TransportMode::Rm, receive, pool: None }
    }

    /// Offers `sink` for one message. The completion has `tag`, and gives `sink` back filled.
    #[inline(always)]
    #[doc(alias = "urma_post_jfr_wr")]
    pub fn post_recv<S: Sink>(&self, sink: S, tag: u64) -> Result<(), Refused<S>> {
        // SAFETY: the builder opened the JFR.
        unsafe { self.jfr.post(sink, tag) }
    }

    /// Posts buffers of `pool`, with tag 0, until the queue is full or the pool is empty. Says how many.
    pub fn refill(&self, pool: &Pool) -> Result<usize> {
        self.jfr.refill(pool)
    }

    /// Asks for one [`Event::ReceiveQueueLow`](crate::Event) when fewer than `limit` receives are left.
    #[doc(alias = "urma_modify_jfr", alias = "rx_threshold")]
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        within("set_limit", "the limit", limit, 0..=self.depth() as u32)?;
        let mask = sys::JFR_RX_THRESHOLD.0;
        let mut attr = sys::urma_jfr_attr_t { mask, rx_threshold: limit, ..Default::default() };
        let _pass = self.jfr.queue.0.gate.enter();
        // SAFETY: the JFR is live, and its gate is held.
        status("urma_modify_jfr", unsafe {
            self.context().library().urma_modify_jfr(self.as_raw(), &mut attr)
        })
    }

    /// Describes it, for a peer to send here directly. RC queues are reached only through jetties.
    pub fn descriptor(&self) -> Result<JettyDescriptor> {
        if self.jfr.mode == TransportMode::Rc {
            return Err(Error::invalid("descriptor", "an RC peer binds to a jetty"));
        }
        let (id, Jfr { mode, token, .. }) = (self.jfr.id(), &*self.jfr);
        self.user.claim.get_or_init(|| Claim::new(&self.jfr.queue, id.id));
        Ok(JettyDescriptor::new(self.context(), TargetKind::ReceiveQueue, id, *mode, *token))
    }

    /// The connection of the messages that are sent to it directly.
    pub fn id(&self) -> ConnectionId {
        self.user.connection.id()
    }

    /// Its address and number.
    pub fn local_id(&self) -> JettyId {
        JettyId::from_raw(self.jfr.id())
    }

    /// How many receives can be posted.
    pub fn depth(&self) -> usize {
        self.jfr.depth_and_posted().0
    }

    /// How many receives have not been polled yet.
    pub fn in_flight(&self) -> usize {
        self.jfr.depth_and_posted().1
    }

    /// Its context.
    pub fn context(&self) -> &Context {
        self.jfr.queue.context()
    }

    /// The C handle, valid while this queue or a jetty of it lives. It has no lock of its own.
    pub fn as_raw(&self) -> *mut sys::urma_jfr_t {
        self.jfr.raw.get()
    }

    /// Deletes it, and gives the completions of its receives that `queues` had not yet given out.
    ///
    /// It fails with [`ErrorKind::Busy`] while a clone or a jetty remains, and the last of those then
    /// deletes it. If the deletion fails, its buffers are leaked. A dropped jetty remains until it has
    /// drained, so [`close`](crate::Jetty::close) the jetties first.
    #[doc(alias = "urma_delete_jfr")]
    pub fn close<'a>(
        self,
        queues: impl IntoIterator<Item = &'a mut CompletionQueue>,
    ) -> Result<Vec<Completion>> {
        let id = self.id();
        let mut queue = queues.into_iter().find(|queue| self.jfr.queue.is_same(queue.as_ref()));
        // Deletion would purge the messages that have come.
        queue.iter_mut().try_for_each(|queue| queue.catch_up())?;
        drop(self.user);
        let busy = || {
            Error::new(ErrorKind::Busy, "close", "a clone or a jetty still uses the queue").with_cure("drop its clones and builders, and `close` its jetties: a dropped one lingers until it has drained")
        };
        Arc::into_inner(self.jfr).ok_or_else(busy)?.delete()?;
        queue.map_or(Ok(Vec::new()), |queue| queue.catch_up().map(|()| queue.take_completions(id)))
    }
}

impl fmt::Debug for ReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ReceiveQueue({} {})", self.jfr.mode, self.local_id())
    }
}
