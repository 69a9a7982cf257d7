//! A path is a pair of RC queue pairs of its own, so destroying the target's stops its writes.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ibverbs::tokio::{AsyncQueuePair, Driver};
use ibverbs::{
    Access, CompletionQueue, GidKind, Init, QueuePair, QueuePairDescriptor, Rc, RegionDescriptor,
};
use verbs_core::Domain;

use super::{
    CAPACITY, Capacity, Chunk, Connect, DEPTH, Flight, Host, PIECES, Post, Rail, Setback, flight,
};
use crate::nic::verbs::VerbsNic;
use crate::transfer::memory::Part;
use crate::transfer::wire::{Ending, NicInfo};
use crate::transfer::{BoxFuture, Result};
use crate::{Config, Fabric, Stats};

struct VerbsRail {
    nic: VerbsNic,
    driver: Driver,
}

pub(super) fn start(nic: VerbsNic, config: &Config, _: &Stats) -> Result<(Arc<dyn Rail>, NicInfo)> {
    let (context, gid) = (nic.domain.context(), nic.port.gid());
    let queue =
        CompletionQueue::builder(context, CAPACITY.min(context.attributes().max_completions));
    let queue = queue.events(config.polling.uses_events()).build()?;
    let class = match (gid.kind, gid.gid.to_ip()) {
        (GidKind::InfiniBand, _) => 0,
        (GidKind::RoceV1, _) => 1,
        (_, IpAddr::V4(_)) => 2,
        (_, IpAddr::V6(_)) => 3,
    };
    let (name, node) = (context.device().name().into(), context.device().numa_node());
    let rail = VerbsRail { driver: Driver::spawn_with(queue, config.polling)?, nic };
    Ok((Arc::new(rail), NicInfo { fabric: Fabric::Verbs, class, node, name }))
}

impl VerbsRail {
    fn build(&self, depth: u32, pieces: u32, access: Access) -> Result<QueuePair<Rc, Init>> {
        let depth = depth.min(self.nic.domain.context().attributes().max_send_depth);
        let builder = QueuePair::builder(&self.nic.domain, &self.driver).port(&self.nic.port);
        builder.send_depth(depth).max_send_sge(pieces).recv_depth(1).remote_access(access).build()
    }

    fn connect(&self, queue: QueuePair<Rc, Init>, theirs: &[u8]) -> Result<AsyncQueuePair> {
        let theirs = QueuePairDescriptor::from_bytes(theirs)?;
        AsyncQueuePair::new(&self.driver, queue.connect_with(&theirs, &self.nic.connect_options)?)
    }
}

impl Rail for VerbsRail {
    fn domain(&self) -> &dyn Domain {
        &self.nic.domain
    }

    fn max_region_size(&self) -> usize {
        self.nic.domain.context().attributes().max_region_size as usize
    }

    fn describe(&self, part: &Part) -> Result<Vec<u8>> {
        Ok(self.nic.domain.describe(part)?.to_bytes())
    }

    fn is_up(&self) -> bool {
        let port = self.nic.domain.context().port_attributes(self.nic.port.number());
        port.is_ok_and(|port| port.is_active()) && self.driver.failure().is_none()
    }

    fn dial(self: Arc<Self>) -> Result<(Vec<u8>, Connect)> {
        // The target is given no way in through this end.
        let limits = self.nic.domain.context().attributes();
        let pieces = PIECES.min(limits.max_send_sge);
        let queue = self.build(DEPTH, pieces, Access::LOCAL)?;
        let capacity = Capacity {
            len: queue.max_send_size(),
            put_pieces: pieces as usize,
            get_pieces: pieces.min(limits.max_read_sge) as usize,
        };
        let ours = queue.descriptor().to_bytes();
        let connect: Connect = Box::new(move |theirs| {
            Ok(Box::new(VerbsLink { queue: self.connect(queue, theirs)?, rail: self, capacity }))
        });
        Ok((ours, connect))
    }

    fn answer(&self, theirs: &[u8]) -> Result<(Vec<u8>, Box<dyn Host>)> {
        let queue = self.build(1, 1, Access::REMOTE_READ_WRITE)?;
        Ok((queue.descriptor().to_bytes(), Box::new(self.connect(queue, theirs)?)))
    }
}

impl Host for AsyncQueuePair {
    fn close(self: Box<Self>) -> BoxFuture<'static, Result<Ending>> {
        Box::pin(async { AsyncQueuePair::close(*self).await.map(|_| Ending::Destroyed) })
    }
}

struct VerbsLink {
    queue: AsyncQueuePair,
    rail: Arc<VerbsRail>,
    capacity: Capacity,
}

impl Post for VerbsLink {
    const FABRIC: Fabric = Fabric::Verbs;

    fn capacity(&self) -> Capacity {
        self.capacity
    }

    async fn post(&self, chunk: Chunk) -> Result<impl Flight, Setback> {
        let (local, key, range) = chunk.operands(Self::FABRIC)?;
        let region = self.rail.nic.domain.import_region(&RegionDescriptor::from_bytes(key)?)?;
        flight(match (chunk.is_put, region.slice(range)?) {
            (true, remote) => self.queue.post_write(local, remote).await,
            (false, remote) => self.queue.post_read(local, remote).await,
        })
    }

    fn spin_longer(&self, time: Duration) {
        self.queue.driver().spin_longer(time);
    }

    async fn close(self, _: bool) -> Result<()> {
        self.queue.close().await.map(drop)
    }
}
