//! The little that streams need of a fabric: one shared receive queue, and a way to send to each peer.

#[cfg(feature = "efa")]
mod efa;
#[cfg(feature = "urma")]
mod urma;
#[cfg(feature = "verbs")]
mod verbs;

use std::ops::RangeInclusive;
use std::sync::Arc;

use verbs_core::{Buffer, ConnectionId, Error, ErrorKind, Pool, Refused, Result};

use super::hub::Hub;
use crate::{Config, Fabric, Stats};

/// The most connections that share a completion queue. Further ones get another hub.
const MAX_CONNECTIONS: usize = 2048;
/// How many frames a connection has in flight: enough for this many bytes, within this range.
const BYTES_IN_FLIGHT: usize = 256 << 10;
const SEND_DEPTHS: RangeInclusive<usize> = 16..=64;

/// An open device with its shared queues. Only `post_recv` is quick.
pub(super) trait Device: Send + Sync + 'static {
    fn register(&self, count: usize, size: usize) -> Result<Pool>;

    fn post_recv(&self, buffer: Buffer) -> Result<(), Refused<Buffer>>;

    fn prepare_link(&self) -> Result<HalfLink>;
}

/// This end of a link, before it knows the other.
pub(super) struct HalfLink {
    pub descriptor: Vec<u8>,
    /// Its queue, if it has one to itself.
    pub id: Option<ConnectionId>,
    pub connect: Box<Connect>,
}

/// Takes the peer's descriptor, and blocks.
type Connect = dyn FnOnce(&[u8]) -> Result<Box<dyn Link>> + Send;

/// Sends to one peer.
pub(super) trait Link: Send {
    fn post_send(&mut self, frame: Buffer, tag: u64) -> Result<(), Refused<Buffer>>;

    /// Ends a link whose queue has not failed. It blocks, as dropping does.
    fn recycle(self: Box<Self>) {}
}

/// What a device reports outside any completion.
pub(super) enum Incident {
    QueueFailed(ConnectionId, Error),
    /// The device has failed, or a queue that all connections share.
    DeviceFailed(Error),
    /// The port or the address that was chosen may be of no use to new connections.
    PortChanged,
}

pub(super) trait Incidents: Send + 'static {
    /// Gives `None` for an event that does not concern streams.
    fn next(&mut self) -> impl Future<Output = Result<Option<Incident>>> + Send;
}

#[cfg(any(feature = "verbs", feature = "urma"))]
fn reported(event: impl std::fmt::Debug) -> Error {
    Error::new(ErrorKind::Device, "event", format!("the device reports {event:?}"))
}

/// What a hub may use of its device.
#[derive(Clone, Debug)]
pub(super) struct Shape {
    pub name: String,
    pub message_size: usize,
    pub receives: usize,
    pub sends: usize,
    /// Of each connection.
    pub send_depth: usize,
    pub connections: usize,
    /// Whether only its own peer can send to a connection's queue, and so answers for all that comes.
    pub has_private_queues: bool,
}

impl Shape {
    fn new(name: &str, config: &Config, max_message_size: usize, max_receives: u32) -> Self {
        Self {
            name: name.to_owned(),
            message_size: config.message_size.min(max_message_size),
            receives: config.receive_buffers.min(max_receives as usize),
            sends: config.send_buffers,
            send_depth: *SEND_DEPTHS.start(),
            connections: MAX_CONNECTIONS,
            has_private_queues: false,
        }
    }

    /// Deepens the send queues for short frames, as far as the device's `limit`. Few in flight would
    /// leave each end waiting for the other.
    fn suit_send_depth(&mut self, limit: u32) {
        let depth =
            (BYTES_IN_FLIGHT / self.message_size).clamp(*SEND_DEPTHS.start(), *SEND_DEPTHS.end());
        self.send_depth = depth.min(limit as usize);
    }

    /// Where each connection has a send queue: the capacity of a completion queue for all of them.
    /// It lowers the number of connections if their queues are deep, or that exceeds `limit`.
    #[cfg(any(feature = "verbs", feature = "urma"))]
    fn fit_send_queues(&mut self, limit: u32) -> u32 {
        // The rest is for URMA's flush marker, and for queues that are still being torn down.
        let each = self.send_depth + 3;
        self.receives = self.receives.min(limit as usize / 2);
        let room = (limit as usize - self.receives) / each;
        let most = MAX_CONNECTIONS * SEND_DEPTHS.start() / self.send_depth.max(1);
        self.connections = self.connections.min(room).min(most).max(1);
        (self.receives + self.connections * each) as u32
    }
}

/// Opens the configured device of `fabric`, and starts a hub on it. It blocks.
pub(super) fn open(fabric: Fabric, config: &Config, stats: &Stats) -> Result<Arc<Hub>> {
    match fabric {
        #[cfg(feature = "verbs")]
        Fabric::Verbs => verbs::open(config, stats),
        #[cfg(feature = "urma")]
        Fabric::Urma => urma::open(config, stats),
        #[cfg(feature = "efa")]
        Fabric::Efa => efa::open(config, stats),
        _ => Err(Error::new(ErrorKind::Unsupported, "open", "it is not an RDMA fabric")),
    }
}
