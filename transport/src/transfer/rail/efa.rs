//! All of a NIC's paths share one endpoint, since a NIC has few queue pairs.
//!
//! Nothing takes back a request or stops a write that is being placed, except closing that endpoint.
//! Its paths are then told, and connect to its successor.

use std::sync::Arc;
use std::time::{Duration, Instant};

use efa::tokio::{AsyncEndpoint, Driver};
use efa::{AddressVector, CompletionQueue, Endpoint, EndpointDescriptor, Peer, RegionDescriptor};
use tokio::runtime::Handle;
use tokio::sync::{Mutex, OwnedRwLockReadGuard, RwLock, watch};
use verbs_core::Domain;

use super::{Capacity, Chunk, Connect, Flight, Host, Post, Rail, Setback, flight, replaced};
use crate::nic::efa::EfaNic;
use crate::transfer::memory::Part;
use crate::transfer::wire::{Ending, NicInfo};
use crate::transfer::{BoxFuture, Error, ErrorKind, Result, Wait};
use crate::{Config, Counter, Fabric, Polling, Stats};

const MAX_DEPTH: u32 = 4096;

struct EfaRail {
    domain: efa::Domain,
    worker: Handle,
    polling: Polling,
    stats: Stats,
    /// Held while an endpoint is being made or closed.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    current: Option<Arc<Shared>>,
    /// An endpoint did not close, so nothing is proven any more.
    failure: Option<Error>,
}

struct Shared {
    /// Each link holds a read lock, and gives it up when the endpoint is lost.
    endpoint: Arc<RwLock<Option<AsyncEndpoint>>>,
    peers: AddressVector,
    descriptor: Vec<u8>,
    born: Instant,
    phase: watch::Sender<Phase>,
}

#[derive(Clone)]
enum Phase {
    Open,
    Closing,
    Closed(Result<()>),
}

pub(super) fn start(
    nic: EfaNic,
    config: &Config,
    stats: &Stats,
) -> Result<(Arc<dyn Rail>, NicInfo)> {
    let (domain, polling, stats) = (nic.domain, config.polling, stats.clone());
    let device = domain.device();
    if device.attributes().max_rma_size == 0 {
        let cause = format!("{} has no RMA", device.name());
        return Err(Error::new(ErrorKind::Unsupported, "open", cause));
    }
    let (name, node) = (device.name().into(), device.numa_node());
    let rail =
        EfaRail { domain, worker: Handle::current(), polling, stats, state: Mutex::default() };
    Ok((Arc::new(rail), NicInfo { fabric: Fabric::Efa, class: 0, node, name }))
}

impl EfaRail {
    /// Blocks.
    fn shared(&self) -> Result<Arc<Shared>> {
        let mut state = self.state.lock().wait();
        if let Some(shared) = &state.current {
            return Ok(shared.clone());
        }
        let (born, depth) =
            (Instant::now(), MAX_DEPTH.min(self.domain.device().attributes().max_send_depth));
        let queue = CompletionQueue::builder(&self.domain, depth + 1);
        let queue = queue.events(self.polling.uses_events()).build()?;
        let endpoint = Endpoint::builder(&queue).send_depth(depth).recv_depth(1).build()?;
        let (peers, descriptor) =
            (endpoint.address_vector().clone(), endpoint.descriptor().to_bytes());
        let driver = (self.worker.enter(), Driver::spawn_with(queue, self.polling)).1?;
        let endpoint = Arc::new(RwLock::new(Some(AsyncEndpoint::new(&driver, endpoint)?)));
        let shared =
            Shared { endpoint, peers, descriptor, born, phase: watch::Sender::new(Phase::Open) };
        Ok(state.current.insert(Arc::new(shared)).clone())
    }
}

impl Shared {
    async fn lost(&self) {
        drop(self.phase.subscribe().wait_for(|phase| !matches!(phase, Phase::Open)).await);
    }
}

impl Rail for EfaRail {
    fn domain(&self) -> &dyn Domain {
        &self.domain
    }

    fn describe(&self, part: &Part) -> Result<Vec<u8>> {
        Ok(self.domain.describe(part)?.to_bytes())
    }

    /// libfabric has no call that gives a link's present state.
    fn is_up(&self) -> bool {
        true
    }

    fn dial(self: Arc<Self>) -> Result<(Vec<u8>, Connect)> {
        let shared = self.shared()?;
        let ours = shared.descriptor.clone();
        let connect: Connect = Box::new(move |theirs| {
            let peer = shared.peers.add_peer(&EndpointDescriptor::from_bytes(theirs)?)?;
            let held = shared.endpoint.clone().try_read_owned().map_err(|_| replaced())?;
            let endpoint =
                OwnedRwLockReadGuard::try_map(held, Option::as_ref).map_err(|_| replaced())?;
            let (len, pieces) = endpoint.with(|endpoint| {
                let limits = endpoint.attributes();
                (limits.max_rma_size, limits.max_rma_sge as usize)
            });
            let capacity = Capacity { len, put_pieces: pieces, get_pieces: pieces };
            Ok(Box::new(EfaLink { endpoint, peer, capacity, shared, rail: self }))
        });
        Ok((ours, connect))
    }

    fn answer(&self, theirs: &[u8]) -> Result<(Vec<u8>, Box<dyn Host>)> {
        let shared = self.shared()?;
        let _peer = shared.peers.add_peer(&EndpointDescriptor::from_bytes(theirs)?)?;
        Ok((shared.descriptor.clone(), Box::new(EfaHost { _peer, shared })))
    }

    fn replace_endpoint(&self, time: Instant) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let mut state = self.state.lock().await;
            if let Some(shared) = state.current.take_if(|shared| shared.born <= time) {
                shared.phase.send_replace(Phase::Closing);
                let endpoint = shared.endpoint.write().await.take();
                let closed = match endpoint {
                    Some(endpoint) => endpoint.close().await.map(drop),
                    None => Ok(()),
                };
                state.failure = state.failure.take().or(closed.clone().err());
                shared.phase.send_replace(Phase::Closed(closed));
                self.stats.count(Counter::Fences);
            }
            state.failure.clone().map_or(Ok(()), Err)
        })
    }
}

struct EfaHost {
    /// `efa-direct` serves only initiators that it has added.
    _peer: Peer,
    shared: Arc<Shared>,
}

impl Host for EfaHost {
    fn lost(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.shared.lost())
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, Result<Ending>> {
        Box::pin(async move {
            let mut phase = self.shared.phase.subscribe();
            match phase.wait_for(|phase| !matches!(phase, Phase::Closing)).await.as_deref() {
                Ok(Phase::Closed(closed)) => closed.clone().map(|()| Ending::Replaced),
                _ => Ok(Ending::Open),
            }
        })
    }
}

struct EfaLink {
    endpoint: OwnedRwLockReadGuard<Option<AsyncEndpoint>, AsyncEndpoint>,
    peer: Peer,
    capacity: Capacity,
    shared: Arc<Shared>,
    rail: Arc<EfaRail>,
}

impl Post for EfaLink {
    const FABRIC: Fabric = Fabric::Efa;

    fn capacity(&self) -> Capacity {
        self.capacity
    }

    async fn post(&self, chunk: Chunk) -> Result<impl Flight, Setback> {
        let (local, key, range) = chunk.operands(Self::FABRIC)?;
        let region = self.rail.domain.import_region(&RegionDescriptor::from_bytes(key)?)?;
        flight(match (chunk.is_put, region.slice(range)?) {
            (true, remote) => self.endpoint.post_write(&self.peer, local, remote).await,
            (false, remote) => self.endpoint.post_read(&self.peer, local, remote).await,
        })
    }

    fn spin_longer(&self, time: Duration) {
        self.endpoint.driver().spin_longer(time);
    }

    async fn lost(&self) {
        self.shared.lost().await;
    }

    async fn close(self, is_idle: bool) -> Result<()> {
        drop((self.endpoint, self.peer));
        if is_idle { Ok(()) } else { self.rail.replace_endpoint(self.shared.born).await }
    }
}
