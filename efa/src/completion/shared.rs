//! What a completion queue shares with its endpoint and its peers.

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use efa_sys::{fid_av, fid_cq};
use verbs_core::provider::{Addressed, BATCH, Fetched, Ledger, is_on_runtime, leak, off_runtime};

use super::State;
use super::record::Record;
use crate::departure::Departing;
use crate::object::Object;
use crate::turn::{Serial, Turn};
use crate::{Domain, Result};

pub(crate) struct QueueCore {
    pub state: Serial<State>,
    pub ledger: Ledger<Addressed>,
    /// A post was refused for a reason that only polling cures, and that may raise no event.
    pub is_stalled: AtomicBool,
    /// The open address vector and its length, for those who need no turn to ask.
    pub vector: AtomicPtr<fid_av>,
    pub peer_count: AtomicUsize,
    /// The poller and the endpoint both hold this core, so its tallies last as long as they must.
    pub departing: Departing,
    raw: Object<fid_cq>,
    /// The ledger, which has the contexts, and the domain, dropped only once the queue has closed.
    parents: ManuallyDrop<(Ledger<Addressed>, Domain)>,
}

/// The ledger bounds requests. Peers' writes with immediate data get the rest.
pub(super) fn size_for(capacity: usize, domain: &Domain) -> usize {
    capacity + domain.device().attributes().max_recv_depth as usize
}

impl QueueCore {
    pub fn new(raw: Object<fid_cq>, ledger: Ledger<Addressed>, domain: &Domain) -> Self {
        let state = State::new(Object::alias(raw.as_ptr()), domain.device());
        Self {
            state: domain.0.serial.beside(state),
            ledger: ledger.clone(),
            is_stalled: AtomicBool::new(false),
            vector: AtomicPtr::default(),
            peer_count: AtomicUsize::new(0),
            departing: Departing::default(),
            raw,
            parents: ManuallyDrop::new((ledger, domain.clone())),
        }
    }

    pub fn domain(&self) -> &Domain {
        &self.parents.1
    }

    /// How many records the provider was asked to have room for.
    pub fn size(&self) -> usize {
        size_for(self.ledger.capacity(), self.domain())
    }

    pub fn as_raw(&self) -> *mut fid_cq {
        self.raw.as_ptr()
    }

    /// Whether waiting for a control call could hold an async task up. Whoever posts to an awaited
    /// queue may have a lock that tasks take, whatever its own thread.
    pub fn must_not_block(&self) -> bool {
        is_on_runtime() || self.ledger.is_awaited()
    }

    /// The turn for a quick call, unless that would hold an async task up.
    #[inline(always)]
    pub fn enter_promptly(&self) -> Option<Turn<'_, State>> {
        self.state.enter_promptly(|| self.must_not_block())
    }

    #[inline(always)]
    pub(super) fn fetch_promptly(&self, records: &mut [Record; BATCH]) -> Result<Fetched> {
        match self.enter_promptly() {
            Some(mut state) => state.fetch(records),
            None => Ok(Fetched { count: 0, drained: false }),
        }
    }
}

impl Drop for QueueCore {
    fn drop(&mut self) {
        let mut raw = std::mem::replace(&mut self.raw, Object::CLOSED);
        // SAFETY: the field is not used again.
        let parents = unsafe { ManuallyDrop::take(&mut self.parents) };
        off_runtime(move || {
            // SAFETY: this is the turn, and an endpoint that has not closed keeps the core alive.
            if let Err(error) = parents.1.exclusively(|| unsafe { raw.close() }) {
                leak(parents, "a completion queue", &error);
            }
        });
    }
}
