//! A path is an RM jetty of the initiator's, aimed at one jetty that the target's NIC has for all.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use urma::tokio::{AsyncJetty, Driver};
use urma::{
    CompletionQueue, Context, Jetty, JettyDescriptor, RegionDescriptor, RemoteRegion, Target,
};
use verbs_core::Domain;
use verbs_core::provider::lock;

use super::{
    CAPACITY, Capacity, Chunk, Connect, DEPTH, Flight, Host, PIECES, Post, Rail, Setback, flight,
};
use crate::nic::urma::{UrmaNic, configure};
use crate::transfer::memory::Part;
use crate::transfer::wire::{Ending, Key, NicInfo};
use crate::transfer::{BoxFuture, Result};
use crate::{Config, Fabric, Stats};

/// The most imported segments that a path keeps. One more starts it afresh.
const MAX_IMPORTS: usize = 256;
/// The device takes no more in a read, whatever it reports.
const MAX_READ_PIECES: usize = 6;

struct UrmaRail {
    /// What peers aim at. It is made when the first one dials.
    target: Mutex<Option<Jetty>>,
    builder: urma::JettyBuilder,
    driver: Driver,
    context: Context,
}

pub(super) fn start(nic: UrmaNic, config: &Config, _: &Stats) -> Result<(Arc<dyn Rail>, NicInfo)> {
    let context = nic.context;
    let capacity = CAPACITY.min(context.attributes().max_completions);
    let queue = CompletionQueue::builder(&context, capacity).events(config.polling.uses_events());
    let driver = Driver::spawn_with(queue.build()?, config.polling)?;
    let builder = configure(Jetty::builder(&driver), config).recv_depth(1);
    let (name, class) = (context.device().name().into(), context.device().is_bonding().into());
    let rail = UrmaRail { target: Mutex::default(), builder, driver, context };
    Ok((Arc::new(rail), NicInfo { fabric: Fabric::Urma, class, node: None, name }))
}

impl Rail for UrmaRail {
    fn domain(&self) -> &dyn Domain {
        &self.context
    }

    fn describe(&self, part: &Part) -> Result<Vec<u8>> {
        Ok(self.context.describe(part)?.to_bytes())
    }

    fn is_up(&self) -> bool {
        let ports = self.context.device().attributes().map(|attributes| attributes.ports);
        ports.is_ok_and(|ports| ports.is_empty() || ports.iter().any(|port| port.is_active()))
            && self.driver.failure().is_none()
    }

    fn dial(self: Arc<Self>) -> Result<(Vec<u8>, Connect)> {
        let connect: Connect = Box::new(move |theirs| {
            let context = self.context.clone();
            let target = context.import_target(&JettyDescriptor::from_bytes(theirs)?)?;
            let depth = DEPTH.min(context.attributes().max_send_depth);
            let builder = self.builder.clone().send_depth(depth).max_send_sge(pieces(&context));
            let jetty = AsyncJetty::new(&self.driver, builder.build()?)?;
            Ok(Box::new(UrmaLink { jetty, target, imports: Mutex::default(), context }))
        });
        Ok((Vec::new(), connect))
    }

    fn answer(&self, _: &[u8]) -> Result<(Vec<u8>, Box<dyn Host>)> {
        let mut target = lock(&self.target);
        let jetty = target.take().map_or_else(|| self.builder.clone().send_depth(1).build(), Ok)?;
        Ok((target.insert(jetty).descriptor().to_bytes(), Box::new(SharedJetty)))
    }
}

fn pieces(context: &Context) -> u32 {
    PIECES.min(context.attributes().max_send_sge)
}

struct SharedJetty;

impl Host for SharedJetty {
    fn close(self: Box<Self>) -> BoxFuture<'static, Result<Ending>> {
        Box::pin(async { Ok(Ending::Open) })
    }
}

struct UrmaLink {
    jetty: AsyncJetty,
    target: Target,
    imports: Mutex<HashMap<Key, RemoteRegion>>,
    context: Context,
}

impl UrmaLink {
    async fn import(&self, key: &Key) -> Result<RemoteRegion> {
        if let Some(known) = lock(&self.imports).get(key) {
            return Ok(known.clone());
        }
        let region = self.context.import_region_async(&RegionDescriptor::from_bytes(key)?).await?;
        let mut imports = lock(&self.imports);
        if imports.len() == MAX_IMPORTS {
            let old = std::mem::take(&mut *imports);
            verbs_core::provider::off_runtime(move || drop(old));
        }
        imports.insert(key.clone(), region.clone());
        Ok(region)
    }
}

impl Post for UrmaLink {
    const FABRIC: Fabric = Fabric::Urma;

    fn capacity(&self) -> Capacity {
        let (limits, put_pieces) = (self.context.attributes(), pieces(&self.context) as usize);
        let len = limits.max_read_size.min(limits.max_write_size);
        Capacity { len, put_pieces, get_pieces: put_pieces.min(MAX_READ_PIECES) }
    }

    async fn post(&self, chunk: Chunk) -> Result<impl Flight, Setback> {
        let (local, key, range) = chunk.operands(Self::FABRIC)?;
        let region = self.import(key).await?;
        flight(match (chunk.is_put, region.slice(range)?) {
            (true, remote) => self.jetty.post_write(&self.target, local, remote).await,
            (false, remote) => self.jetty.post_read(&self.target, local, remote).await,
        })
    }

    fn spin_longer(&self, time: Duration) {
        self.jetty.driver().spin_longer(time);
    }

    async fn close(self, _: bool) -> Result<()> {
        self.jetty.close().await.map(drop)
    }
}
