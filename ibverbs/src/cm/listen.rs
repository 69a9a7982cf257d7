//! Taking requests for connections.

use std::ffi::c_int;
use std::net::SocketAddr;

use super::handshake::{Depths, checked_length, peer_gave_up};
use super::id::Id;
use super::{Ends, Handshake, MAX_REJECT_DATA, Manager, waitable};
use crate::call::status;
use crate::sys::{self, rdma_cm_event_type as Type, socket_address};
use crate::{ConnectOptions, Error, ErrorKind, Init, QueuePair, Rc, Result};

impl Manager {
    /// Listens on one device's address, or on all devices if the address is unspecified. Port 0
    /// means any free one.
    #[doc(alias = "rdma_bind_addr", alias = "rdma_listen")]
    pub fn listen(&self, address: SocketAddr) -> Result<Listener> {
        let id = self.new_id()?;
        if self.reuse_address {
            id.set_option(sys::RDMA_OPTION_ID_REUSEADDR, 1 as c_int)?;
        }
        if let Some(only) = self.ipv6_only.filter(|_| address.is_ipv6()) {
            id.set_option(sys::RDMA_OPTION_ID_AFONLY, c_int::from(only))?;
        }
        let (library, mut raw) = (id.library(), socket_address::to_c(address));
        let backlog = self.backlog.clamp(1, c_int::MAX as u32) as c_int;
        // SAFETY: the identifier is alive, and the address is whole.
        let started = unsafe {
            status("rdma_bind_addr", || library.rdma_bind_addr(id.as_raw(), (&raw mut raw).cast()))
                .and_then(|()| status("rdma_listen", || library.rdma_listen(id.as_raw(), backlog)))
        };
        started.map_err(|error| match error.raw_os_error() {
            // The kernel says this too when a listener on the unspecified address has the port.
            Some(libc::EADDRNOTAVAIL) if address.ip().is_unspecified() => {
                error.with_kind(ErrorKind::Busy).with_cure("choose a port that is free")
            }
            Some(libc::EADDRNOTAVAIL | libc::ENODEV) => foreign_address(error),
            _ => error,
        })?;
        Ok(Listener { address: id.local_addr()?, id, is_removed: false })
    }
}

pub(super) fn foreign_address(error: Error) -> Error {
    error
        .with_kind(ErrorKind::NoDevice)
        .with_cure("name a free port, on an address of an RDMA device's interface")
}

/// Takes [`Request`]s on an address. Dropping it rejects those that have not been polled, and leaves
/// the others alone.
#[derive(Debug)]
pub struct Listener {
    id: Id,
    address: SocketAddr,
    is_removed: bool,
}

impl Listener {
    /// Its address, with the port that was chosen.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The next request, if there is one now.
    ///
    /// [`NoDevice`](ErrorKind::NoDevice) ends the listener. Any other error costs at most one request,
    /// which is rejected.
    #[doc(alias = "rdma_get_request")]
    pub fn poll(&mut self) -> Result<Option<Request>> {
        while !self.is_removed {
            let Some(event) = self.id.next_event()? else { return Ok(None) };
            self.is_removed = event.kind == Type::RDMA_CM_EVENT_DEVICE_REMOVAL;
            if let Some(mut id) = event.request {
                id.separate()?;
                let (ends, private_data, depths) =
                    (Ends::of(&id)?, event.private_data, event.depths);
                return Ok(Some(Request { id, ends, private_data, depths }));
            }
        }
        Err(Error::os("rdma_listen", libc::ENODEV))
    }

    /// The C handle, valid while this listener lives.
    pub fn as_raw(&self) -> *mut sys::rdma_cm_id {
        self.id.as_raw()
    }
}

waitable! {
    /// Waits for the next request.
    Listener.id.channel -> Request
}

/// A peer's request to connect. Dropping it rejects it.
#[derive(Debug)]
#[must_use = "dropping it rejects the request"]
pub struct Request {
    id: Id,
    ends: Ends,
    private_data: Vec<u8>,
    depths: Depths,
}

impl Request {
    /// Its addresses, and the device that the queue pair must be made on.
    pub fn ends(&self) -> &Ends {
        &self.ends
    }

    /// What the peer sent with it. InfiniBand and RoCE pad that with zeros, so it must state its own
    /// length.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Accepts it. On failure the request is rejected, and the queue pair dropped.
    ///
    /// The peer may send before this side's handshake has ended, so post receives first. It sees
    /// `private_data`, which may have [`MAX_ACCEPT_DATA`](super::MAX_ACCEPT_DATA) bytes, or 255 on iWARP.
    #[doc(alias = "rdma_accept")]
    pub fn accept(self, qp: QueuePair<Rc, Init>, private_data: &[u8]) -> Result<Handshake> {
        self.accept_with(qp, private_data, &ConnectOptions::new())
    }

    /// Like [`accept`](Self::accept), with this side's timers. The options may name no path.
    pub fn accept_with(
        self,
        qp: QueuePair<Rc, Init>,
        private_data: &[u8],
        options: &ConnectOptions,
    ) -> Result<Handshake> {
        Handshake::accept(
            self.id,
            self.ends,
            qp,
            (self.private_data, self.depths),
            private_data,
            options,
        )
    }

    /// Turns it down, even if this call fails. The peer sees `private_data`, which may have
    /// [`MAX_REJECT_DATA`] bytes, or 255 on iWARP.
    #[doc(alias = "rdma_reject")]
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        let length = checked_length("reject", &self.ends, private_data, MAX_REJECT_DATA)?;
        // SAFETY: the identifier is alive, and the data has this length.
        status("rdma_reject", || unsafe {
            self.id.library().rdma_reject(self.id.as_raw(), private_data.as_ptr().cast(), length)
        })
        .or_else(|error| if peer_gave_up(&error) { Ok(()) } else { Err(error) })
    }

    /// The C handle, valid while this request lives.
    pub fn as_raw(&self) -> *mut sys::rdma_cm_id {
        self.id.as_raw()
    }
}
