//! The other ends of an endpoint.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use efa_sys::*;
use verbs_core::provider::{Connection, Until, is_on_runtime, off_runtime, warn};

use crate::completion::QueueCore;
use crate::device::Provider;
use crate::{ConnectionId, Device, EndpointDescriptor, Error, ErrorKind, Result};

/// Adds peers to an [`Endpoint`](crate::Endpoint), from any thread. Clones are the same vector.
#[derive(Clone)]
#[doc(alias = "fid_av")]
pub struct AddressVector {
    pub(crate) queue: Arc<QueueCore>,
    pub(crate) endpoint: ConnectionId,
    pub(crate) own: Arc<EndpointDescriptor>,
}

impl AddressVector {
    /// Adds a peer, or gives another handle to one that was added before.
    ///
    /// If an earlier peer had the same address, it has restarted: its handles become
    /// [stale](Peer::is_stale). On EFA the first peer on each NIC costs a call into the kernel.
    #[doc(alias = "fi_av_insert")]
    pub fn add_peer(&self, descriptor: &EndpointDescriptor) -> Result<Peer> {
        self.own.check_peer(descriptor)?;
        check_shm_peer(self.queue.domain().device(), &descriptor.address)?;
        // Declared first, so that it is dropped after the turn ends.
        let predecessor;
        let mut state = self.queue.state.lock();
        let directory = state.open_directory().ok_or_else(|| {
            Error::new(ErrorKind::Cancelled, "add_peer", "the endpoint has been closed")
        })?;
        let known = directory.find(&descriptor.address);
        predecessor = known.and_then(|entry| entry.peer.upgrade());
        if let Some(peer) = &predecessor {
            if peer.descriptor.instance == descriptor.instance {
                return Ok(Peer(peer.clone()));
            }
            peer.endpoint.store(ConnectionId::NONE.to_bits(), Ordering::Relaxed);
        }
        let index = match known {
            Some(entry) => entry.index,
            // SAFETY: the endpoint is open, and `check_peer` has passed a well-formed address.
            None => unsafe { directory.insert(&descriptor.address) }?,
        };
        let peer = Arc::new(PeerCore {
            index,
            endpoint: AtomicU64::new(self.endpoint.to_bits()),
            connection: ManuallyDrop::new(Connection::fresh()),
            descriptor: descriptor.clone(),
            queue: self.queue.clone(),
        });
        directory.assign(&descriptor.address, &peer, peer.connection.id());
        self.queue.peer_count.store(directory.len(), Ordering::Relaxed);
        Ok(Peer(peer))
    }

    /// How many peers it has.
    pub fn len(&self) -> usize {
        if self.as_raw().is_null() { 0 } else { self.queue.peer_count.load(Ordering::Relaxed) }
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The C handle, or null once the endpoint has closed.
    pub fn as_raw(&self) -> *mut fid_av {
        self.queue.vector.load(Ordering::Acquire)
    }
}

/// From libfabric 2.5, `shm` follows a wild pointer when the peer is in the same process.
fn check_shm_peer(device: &Device, address: &[u8]) -> Result<()> {
    if device.kind() != Provider::Shm || device.library_version() < (2, 5) {
        return Ok(());
    }
    let address = String::from_utf8_lossy(address);
    let name = address.split_once("://").map_or(&*address, |(_, name)| name);
    if name.starts_with(&format!("{}:", std::process::id())) {
        let cause = "this release of shm cannot reach an endpoint of the same process";
        return Err(Error::new(ErrorKind::Unsupported, "add_peer", cause)
            .with_cure("use two processes, or tcp;ofi_rxm"));
    }
    Ok(())
}

impl fmt::Debug for AddressVector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AddressVector").field("endpoint", &self.endpoint).finish_non_exhaustive()
    }
}

/// Another endpoint, as one entry of an [`AddressVector`]. Clones share the entry.
///
/// The entry is removed when the last handle has gone and every request that named it has been polled.
#[derive(Clone)]
#[doc(alias = "fi_addr_t")]
pub struct Peer(pub(crate) Arc<PeerCore>);

pub(crate) struct PeerCore {
    pub index: fi_addr_t,
    /// The id of the endpoint that may post to it, or none once it is stale.
    endpoint: AtomicU64,
    connection: ManuallyDrop<Connection>,
    descriptor: EndpointDescriptor,
    queue: Arc<QueueCore>,
}

impl Peer {
    /// The [`connection`](verbs_core::Completion::connection) of requests to it and of messages from it.
    #[inline]
    pub fn id(&self) -> ConnectionId {
        self.0.connection.id()
    }

    /// What it was added from.
    pub fn descriptor(&self) -> &EndpointDescriptor {
        &self.0.descriptor
    }

    /// Whether a newer endpoint has been added at its address. Requests to it are then refused.
    #[inline]
    pub fn is_stale(&self) -> bool {
        self.is_current_on(ConnectionId::NONE)
    }

    #[inline(always)]
    pub(crate) fn is_current_on(&self, endpoint: ConnectionId) -> bool {
        self.0.endpoint.load(Ordering::Relaxed) == endpoint.to_bits()
    }

    /// Its entry in the address vector.
    #[inline]
    pub fn as_raw(&self) -> fi_addr_t {
        self.0.index
    }
}

impl Drop for PeerCore {
    fn drop(&mut self) {
        let departure = Departure {
            index: self.index,
            // SAFETY: the field is not used again.
            connection: unsafe { ManuallyDrop::take(&mut self.connection) },
            address: std::mem::take(&mut self.descriptor.address),
            queue: self.queue.clone(),
        };
        if is_on_runtime() {
            // Through the poller, whose chores share one thread however many peers go.
            self.queue.ledger.defer(Until::Drained, || off_runtime(|| departure.carry_out()));
        } else {
            departure.carry_out();
        }
    }
}

/// A peer that no handle and no request names any more.
struct Departure {
    index: fi_addr_t,
    connection: Connection,
    address: Vec<u8>,
    queue: Arc<QueueCore>,
}

impl Departure {
    /// Removes its entry, unless another peer has that.
    fn carry_out(self) {
        let Self { index, connection, address, queue } = self;
        let mut state = queue.state.lock();
        // Removing from the vector of a closed endpoint faults on EFA.
        let Some(directory) = state.open_directory() else { return };
        // `shm` would unmap a peer whose messages it has yet to read.
        let is_shm = queue.domain().device().kind() == Provider::Shm;
        let (mut removed, mut has_records) = (Ok(()), false);
        if directory.release(&address) && !is_shm {
            // SAFETY: the endpoint is open, and every request that named the entry held one of its users.
            removed = unsafe { directory.remove(index) };
            if removed.is_ok() {
                directory.forget(&address);
            }
            // The next peer may get this index, so the records that bear it are attributed now.
            has_records = state.set_records_aside(queue.ledger.capacity());
        }
        if state.directory.connection(index) == connection.id() {
            state.directory.disown(index);
        }
        queue.peer_count.store(state.directory.len(), Ordering::Relaxed);
        drop(state);
        if has_records {
            // Wakes the poller, which the provider's descriptor no longer will.
            queue.ledger.defer(Until::Drained, || {});
        }
        if let Err(error) = removed {
            warn(format_args!("a peer stays in its address vector: {error}"));
        }
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Peer").field(&self.id()).field(self.descriptor()).finish()
    }
}
