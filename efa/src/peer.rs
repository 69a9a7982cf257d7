//! The other ends of an endpoint.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use efa_sys::*;
use verbs_core::provider::{Connection, Tally};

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
        predecessor = known.and_then(|entry| entry.lease.upgrade());
        if let Some(lease) = &predecessor {
            if lease.peer.descriptor.instance == descriptor.instance {
                return Ok(Peer { core: lease.peer.clone(), lease: lease.clone() });
            }
            lease.peer.endpoint.store(ConnectionId::NONE.to_bits(), Ordering::Relaxed);
        }
        let index = match known {
            Some(entry) => entry.index,
            // SAFETY: the endpoint is open, and `check_peer` has passed a well-formed address.
            None => unsafe { directory.insert(&descriptor.address) }?,
        };
        let connection = Connection::fresh();
        let core = Arc::new(PeerCore {
            index,
            endpoint: AtomicU64::new(self.endpoint.to_bits()),
            tally: Tally::new(connection.id()),
            connection,
            descriptor: descriptor.clone(),
        });
        let lease = Arc::new(Lease { peer: core.clone(), queue: self.queue.clone() });
        directory.assign(&core, &lease);
        self.queue.peer_count.store(directory.len(), Ordering::Relaxed);
        Ok(Peer { core, lease })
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
/// The entry is removed when the last handle has gone. If requests name it then, a poll after the last
/// of them removes it. It also waits while the completion queue cannot be read to its end.
#[derive(Clone)]
#[doc(alias = "fi_addr_t")]
pub struct Peer {
    pub(crate) core: Arc<PeerCore>,
    pub(crate) lease: Arc<Lease>,
}

pub(crate) struct PeerCore {
    pub index: fi_addr_t,
    /// The id of the endpoint that may post to it, or none once it is stale.
    endpoint: AtomicU64,
    /// Its plain sends and writes. Each other request holds the lease.
    pub tally: Tally,
    pub connection: Connection,
    pub descriptor: EndpointDescriptor,
}

/// Keeps a peer in its address vector.
pub(crate) struct Lease {
    peer: Arc<PeerCore>,
    queue: Arc<QueueCore>,
}

impl Peer {
    /// The [`connection`](verbs_core::Completion::connection) of requests to it and of messages from it.
    #[inline]
    pub fn id(&self) -> ConnectionId {
        self.core.connection.id()
    }

    /// What it was added from.
    pub fn descriptor(&self) -> &EndpointDescriptor {
        &self.core.descriptor
    }

    /// Whether a newer endpoint has been added at its address. Requests to it are then refused.
    #[inline]
    pub fn is_stale(&self) -> bool {
        self.is_current_on(ConnectionId::NONE)
    }

    #[inline(always)]
    pub(crate) fn is_current_on(&self, endpoint: ConnectionId) -> bool {
        self.core.endpoint.load(Ordering::Relaxed) == endpoint.to_bits()
    }

    /// Its entry in the address vector.
    #[inline]
    pub fn as_raw(&self) -> fi_addr_t {
        self.core.index
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.queue.depart(self.peer.clone());
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Peer").field(&self.id()).field(self.descriptor()).finish()
    }
}
