//! A completion queue as its queues see it.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::{fmt, ptr};

use verbs_core::provider::{AnyOrder, Connection, Gate, Ledger, leak};

use super::Record;
use super::channel::Channel;
use super::peers::Peers;
use super::purge::Claims;
use crate::call::{Raw, pointer, status};
use crate::event::{Role, Subject};
use crate::queue::Jfr;
use crate::{ConnectionId, Context, Result, sys};

/// Names a [`CompletionQueue`](crate::CompletionQueue) to the builders of queues, on any thread. It
/// cannot poll.
#[derive(Clone)]
pub struct CompletionQueueHandle(pub(crate) Arc<Jfc>);

pub(crate) struct Jfc {
    /// Held to poll, arm and flush, which share state outside liburma's locks. On a bonding device it is also
    /// held to post and to delete.
    pub gate: Gate<Desk>,
    pub raw: Raw<sys::urma_jfc_t>,
    pub ledger: Ledger<AnyOrder>,
    pub channel: Option<Channel>,
    /// `None` only while the JFC is dropped.
    subject: Option<Subject>,
    name: Connection,
    pub context: Context,
}

/// What the gate guards beside liburma's own state.
#[derive(Default)]
pub(crate) struct Desk {
    /// Whether a poll must look at anything below.
    pub needs_care: bool,
    /// Records that flushing gave. They come before the JFC's own.
    pub flushed: VecDeque<Record>,
    /// A poll failed after it had given records, and the failure is still to be reported.
    pub has_failed: bool,
    pub peers: Option<Peers>,
    pub claims: Claims,
    /// The receive queues that polling keeps full.
    pub refilled: Arc<[Weak<Jfr>]>,
}

impl Jfc {
    pub fn new(
        context: &Context,
        ledger: Ledger<AnyOrder>,
        vector: u32,
        events: bool,
    ) -> Result<Self> {
        let channel = events.then(|| Channel::new(context)).transpose()?;
        let mut config = sys::urma_jfc_cfg_t {
            depth: ledger.capacity() as u32,
            // Its lock keeps a poll apart from the purge that ends a deletion.
            flag: sys::urma_jfc_flag_t::NONE,
            ceqn: vector,
            jfce: channel.as_ref().map_or(ptr::null_mut(), |channel| channel.raw.get()),
            user_ctx: 0,
        };
        // SAFETY: the context and the channel are live, and are kept as long as the JFC.
        let raw = pointer("urma_create_jfc", || unsafe {
            context.library().urma_create_jfc(context.as_raw(), &mut config)
        })?;
        let (name, context) = (Connection::fresh(), context.clone());
        let subject = Some(Subject::new(&context, raw.get(), Role::Whole, name.id()));
        Ok(Self { gate: Gate::default(), raw, ledger, channel, subject, name, context })
    }
}

impl Drop for Jfc {
    fn drop(&mut self) {
        self.subject = None;
        // SAFETY: every queue holds its JFC, so none is left, and every event was acknowledged.
        let code = unsafe { self.context.library().urma_delete_jfc(self.raw.get()) };
        if let Err(error) = status("urma_delete_jfc", code) {
            leak((self.channel.take(), self.context.clone()), "a completion queue", &error);
        }
    }
}

impl CompletionQueueHandle {
    /// Names the queue in [`Event`](crate::Event)s.
    pub fn id(&self) -> ConnectionId {
        self.0.name.id()
    }

    /// Its context.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// How many entries it has.
    pub fn capacity(&self) -> usize {
        self.0.ledger.capacity()
    }

    /// How many entries no queue has reserved.
    pub fn unreserved(&self) -> usize {
        self.0.ledger.unreserved()
    }

    /// The C handle, valid while this handle lives. Polling through it would lose requests.
    pub fn as_raw(&self) -> *mut sys::urma_jfc_t {
        self.0.raw.get()
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl AsRef<Self> for CompletionQueueHandle {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl fmt::Debug for CompletionQueueHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueueHandle").field("capacity", &self.capacity()).finish()
    }
}
