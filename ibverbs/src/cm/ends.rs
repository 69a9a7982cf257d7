//! Where a connection starts and ends.

use std::net::SocketAddr;

use super::id::Id;
use crate::call::text;
use crate::{Context, Device, Error, ErrorKind, Gid, Library, Port, Result, sys};

/// The two addresses of a connection, and the local device and port that rdma_cm chose for it.
#[derive(Clone, Debug)]
pub struct Ends {
    local: SocketAddr,
    peer: SocketAddr,
    device: String,
    is_iwarp: bool,
    port: u8,
    gid: Gid,
    library: Library,
}

impl Ends {
    pub(super) fn of(id: &Id) -> Result<Self> {
        // SAFETY: the identifier is alive, and keeps its context and device so.
        let (device, port, gid) = unsafe {
            let record = &*id.as_raw();
            let context = record
                .verbs
                .as_ref()
                .ok_or_else(|| Error::os("rdma_get_cm_event", libc::ENODEV))?;
            (&*context.device, record.port_num, record.route.addr.addr.ibaddr.sgid)
        };
        let (local, peer, library) =
            (id.local_addr()?, id.peer_addr()?, id.library().verbs()?.clone());
        let is_iwarp = device.transport_type == sys::ibv_transport_type::IBV_TRANSPORT_IWARP;
        Ok(Self {
            local,
            peer,
            device: text(&device.name),
            is_iwarp,
            port,
            gid: Gid::from_raw(gid),
            library,
        })
    }

    /// This side's address.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// The peer's address.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// The name of the device that the queue pair must be made on.
    pub fn device_name(&self) -> &str {
        &self.device
    }

    /// That device. Any context of it will do, so open it once and keep it for later connections.
    pub fn device(&self) -> Result<Device> {
        Device::named_in(&self.library, &self.device)
    }

    /// Whether `context` is one of that device.
    pub fn is_on(&self, context: &Context) -> bool {
        context.library().is_same(&self.library) && context.device().name() == self.device
    }

    /// The local port and GID. A queue pair that was made on another is moved here when it connects.
    pub fn port(&self, context: &Context) -> Result<Port> {
        self.check("port", context)?;
        // On iWARP, rdma_cm names a GID that is not in the table.
        match context.gids(self.port)?.iter().rfind(|entry| entry.gid == self.gid) {
            Some(entry) => context.port_with_gid(self.port, entry.index),
            None => context.port(self.port),
        }
    }

    pub(super) fn is_iwarp(&self) -> bool {
        self.is_iwarp
    }

    pub(super) fn starts_at(&self, port: &Port) -> bool {
        port.number() == self.port && (self.is_iwarp || port.gid().gid == self.gid)
    }

    pub(super) fn check(&self, call: &'static str, context: &Context) -> Result<()> {
        if self.is_on(context) {
            return Ok(());
        }
        let (local, ours, given) = (self.local.ip(), &self.device, context.device().name());
        let cause = format!("{local} is an address of {ours}, and this context is of {given}");
        Err(Error::new(ErrorKind::WrongDomain, call, cause)
            .with_cure("use a context of Ends::device"))
    }
}
