//! Finding the way to a peer.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::ptr::null_mut;
use std::sync::Arc;

use super::id::{Channel, Id};
use super::{Ends, Handshake, Manager, finished, waitable};
use crate::call::status;
use crate::sys::{self, rdma_cm_event_type as Type, socket_address};
use crate::{ConnectOptions, Error, ErrorKind, Init, QueuePair, Rc, Result};

impl Manager {
    /// Starts to look for the device and the path that lead to `peer`. It does not contact the peer's
    /// program.
    #[doc(alias = "rdma_resolve_addr", alias = "rdma_resolve_route")]
    pub fn resolve(&self, peer: SocketAddr) -> Result<Resolving> {
        self.start_resolving(None, peer)
    }

    /// Like [`resolve`](Self::resolve), from the device that has the address `local`. Port 0 means any.
    pub fn resolve_from(&self, local: SocketAddr, peer: SocketAddr) -> Result<Resolving> {
        if local.is_ipv4() != peer.is_ipv4() {
            return Err(Error::invalid(
                "resolve_from",
                format!("{local} and {peer} are not of one IP version"),
            ));
        }
        self.start_resolving(Some(local), peer)
    }

    fn start_resolving(&self, local: Option<SocketAddr>, peer: SocketAddr) -> Result<Resolving> {
        let id = self.new_id()?;
        // The kernel refuses a timeout of zero.
        let millis = self.resolve_timeout.as_millis().clamp(1, c_int::MAX as u128) as c_int;
        let (mut source, mut target) =
            (local.map(socket_address::to_c), socket_address::to_c(peer));
        let source = source.as_mut().map_or(null_mut(), |source| (&raw mut *source).cast());
        // SAFETY: the identifier is alive, and the addresses are whole.
        status("rdma_resolve_addr", || unsafe {
            id.library().rdma_resolve_addr(id.as_raw(), source, (&raw mut target).cast(), millis)
        })
        .map_err(|error| explain(error, peer))?;
        Ok(Resolving { channel: id.channel.clone(), id: Some(id), peer, millis })
    }
}

fn explain(error: Error, peer: SocketAddr) -> Error {
    match error.raw_os_error() {
        Some(libc::EADDRNOTAVAIL) => super::listen::foreign_address(error),
        _ if matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::NoDevice) => error
            .with_cure(format!(
                "check that the route to {} goes through an RDMA device's interface",
                peer.ip()
            )),
        _ => error,
    }
}

/// The search for a [`Route`].
#[derive(Debug)]
#[must_use = "dropping it cancels the search"]
pub struct Resolving {
    id: Option<Id>,
    channel: Arc<Channel>,
    peer: SocketAddr,
    millis: c_int,
}

impl Resolving {
    /// The route, if it has been found. After a route or an error, there is nothing more to poll for.
    pub fn poll(&mut self) -> Result<Option<Route>> {
        let mut id = self.id.take().ok_or_else(finished)?;
        if self.advance(&mut id).map_err(|error| explain(error, self.peer))? {
            return Ok(Some(Route { ends: Ends::of(&id)?, id }));
        }
        self.id = Some(id);
        Ok(None)
    }

    fn advance(&self, id: &mut Id) -> Result<bool> {
        while let Some(event) = id.next_event()? {
            match event.kind {
                // SAFETY: the identifier is alive, and this event says that it has a device.
                Type::RDMA_CM_EVENT_ADDR_RESOLVED => status("rdma_resolve_route", || unsafe {
                    id.library().rdma_resolve_route(id.as_raw(), self.millis)
                })?,
                Type::RDMA_CM_EVENT_ROUTE_RESOLVED => return Ok(true),
                Type::RDMA_CM_EVENT_ROUTE_ERROR => {
                    return Err(event.into_error("rdma_resolve_route"));
                }
                _ => return Err(event.into_error("rdma_resolve_addr")),
            }
        }
        Ok(false)
    }
}

waitable! {
    /// Waits for the route.
    Resolving.channel -> Route
}

/// The way to a peer, good for one connection.
#[derive(Debug)]
pub struct Route {
    id: Id,
    ends: Ends,
}

impl Route {
    /// Its addresses, and the device that the queue pair must be made on.
    pub fn ends(&self) -> &Ends {
        &self.ends
    }

    /// Asks the peer to connect. On failure the queue pair is dropped.
    ///
    /// The peer may send as soon as it has accepted, so post receives first. It sees `private_data`,
    /// which may have [`MAX_REQUEST_DATA`](super::MAX_REQUEST_DATA) bytes, or 255 on iWARP.
    #[doc(alias = "rdma_connect")]
    pub fn connect(self, qp: QueuePair<Rc, Init>, private_data: &[u8]) -> Result<Handshake> {
        self.connect_with(qp, private_data, &ConnectOptions::new())
    }

    /// Like [`connect`](Self::connect), with this side's timers. The options may name no path.
    pub fn connect_with(
        self,
        qp: QueuePair<Rc, Init>,
        private_data: &[u8],
        options: &ConnectOptions,
    ) -> Result<Handshake> {
        Handshake::connect(self.id, self.ends, qp, private_data, options)
    }

    /// The C handle, valid while this route lives.
    pub fn as_raw(&self) -> *mut sys::rdma_cm_id {
        self.id.as_raw()
    }
}
