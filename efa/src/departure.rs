//! Removing a peer once nothing names it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use verbs_core::provider::{BATCH, Until, is_on_runtime, lock, off_runtime, warn};

use crate::completion::QueueCore;
use crate::device::Provider;
use crate::peer::PeerCore;

/// Peers that have no handle any more, but whose tallies the ledger still uses, or whose entry an
/// unread record may name.
#[derive(Default)]
pub(crate) struct Departing {
    has_any: AtomicBool,
    peers: Mutex<VecDeque<Arc<PeerCore>>>,
}

impl QueueCore {
    /// Takes over a peer whose lease has ended.
    pub fn depart(self: &Arc<Self>, peer: Arc<PeerCore>) {
        if peer.tally.is_idle() { self.dismiss(peer) } else { self.postpone(peer) }
    }

    fn postpone(&self, peer: Arc<PeerCore>) {
        let mut peers = lock(&self.departing.peers);
        peers.push_back(peer);
        self.departing.has_any.store(true, Ordering::Relaxed);
    }

    /// Removes the departing peers that have become idle. The poller calls it before it reads.
    #[inline(always)]
    pub fn review_departures(self: &Arc<Self>) {
        if self.departing.has_any.load(Ordering::Relaxed) {
            self.dismiss_idle();
        }
    }

    /// It looks at a few in turn, so a poll costs the same however many wait.
    #[cold]
    #[inline(never)]
    fn dismiss_idle(self: &Arc<Self>) {
        let (mut peers, mut idle) = (lock(&self.departing.peers), Vec::new());
        for _ in 0..peers.len().min(BATCH) {
            match peers.pop_front() {
                Some(peer) if peer.tally.is_idle() => idle.push(peer),
                busy => peers.extend(busy),
            }
        }
        self.departing.has_any.store(!peers.is_empty(), Ordering::Relaxed);
        drop(peers);
        idle.into_iter().for_each(|peer| self.dismiss(peer));
    }

    fn dismiss(self: &Arc<Self>, peer: Arc<PeerCore>) {
        if !is_on_runtime() {
            return self.remove(peer);
        }
        // Through the poller, whose chores share one thread however many peers go.
        let queue = self.clone();
        self.ledger.defer(Until::Drained, || off_runtime(move || queue.remove(peer)));
    }

    /// Removes an idle peer's entry, unless another peer has that too.
    fn remove(&self, peer: Arc<PeerCore>) {
        let (index, address) = (peer.index, &peer.descriptor.address);
        let mut state = self.state.lock();
        // Removing from the vector of a closed endpoint faults on EFA.
        let Some(directory) = state.open_directory() else { return };
        // `shm` would unmap a peer whose messages it has yet to read.
        let is_shm = self.domain().device().kind() == Provider::Shm;
        let frees_index = directory.has_one_user(address) && !is_shm;
        // The next peer may get this index, so the records that bear it are attributed first. Under a
        // flood that has no end, and the entry stays until the poller has caught up.
        let room = self.size().saturating_sub(state.records_aside());
        let must_wait = frees_index && !state.set_records_aside(room);
        let mut removed = Ok(());
        if !must_wait {
            state.directory.release(address);
            if frees_index {
                // SAFETY: the endpoint is open, and each of the entry's users was idle when it went.
                removed = unsafe { state.directory.remove(index) };
                if removed.is_ok() {
                    state.directory.forget(address);
                }
                // A provider's own thread may have added a few.
                state.set_records_aside(self.ledger.capacity());
            }
            if state.directory.connection(index) == peer.connection.id() {
                state.directory.disown(index);
            }
            self.peer_count.store(state.directory.len(), Ordering::Relaxed);
        }
        let has_records = frees_index && state.records_aside() > 0;
        drop(state);
        if must_wait {
            self.postpone(peer);
        }
        if has_records {
            // Wakes the poller, which the provider's descriptor no longer will.
            self.ledger.defer(Until::Drained, || {});
        }
        if let Err(error) = removed {
            warn(format_args!("a peer stays in its address vector: {error}"));
        }
    }
}
