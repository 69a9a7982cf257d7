//! All of an engine's NICs.

use std::sync::Arc;
use std::time::Instant;

use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::Rail;
use crate::nic::Nic as Open;
use crate::transfer::wire::{MAX_NIC_NAME_LEN, MAX_NICS, NicInfo, PAGE, printable};
use crate::transfer::workers::Workers;
use crate::transfer::{EngineBuilder, Error, ErrorKind, Result};
use crate::{Config, Fabric, Mode, Stats};

pub(in crate::transfer) struct Nic {
    pub rail: Arc<dyn Rail>,
    pub info: NicInfo,
    /// Its driver and its paths run here.
    pub worker: Handle,
    /// Stops all of its paths.
    pub outage: Notify,
}

pub(in crate::transfer) struct Fleet {
    /// In the configuration's order of fabrics.
    pub nics: Vec<Nic>,
    /// Why there are none.
    pub lack: Option<Error>,
    pub workers: Arc<Workers>,
    pub stats: Stats,
    max_region_size: usize,
}

/// Makes a rail of an open NIC. The runtime of its worker is entered.
pub(super) type Start<N> = fn(N, &Config, &Stats) -> Result<(Arc<dyn Rail>, NicInfo)>;

impl Fleet {
    /// Blocks.
    pub fn open(settings: &EngineBuilder, workers: &Arc<Workers>) -> Self {
        let mut fleet = Self {
            nics: Vec::new(),
            lack: None,
            workers: workers.clone(),
            stats: settings.transport.stats().clone(),
            max_region_size: settings.max_region_size,
        };
        let is_tcp_only = settings.transport.policy().mode() == Mode::TcpOnly;
        for fabric in settings.transport.config().fabrics.iter().filter(|_| !is_tcp_only) {
            match fabric {
                #[cfg(feature = "verbs")]
                Fabric::Verbs => fleet.add(settings, super::verbs::start),
                #[cfg(feature = "urma")]
                Fabric::Urma => fleet.add(settings, super::urma::start),
                #[cfg(feature = "efa")]
                Fabric::Efa => fleet.add(settings, super::efa::start),
                _ => {}
            }
        }
        let none = || Error::new(ErrorKind::NoDevice, "bind", "no fabric was to be used");
        fleet.lack = fleet.nics.is_empty().then(|| fleet.lack.take().unwrap_or_else(none));
        fleet
    }

    fn add<N: Open>(&mut self, settings: &EngineBuilder, start: Start<N>) {
        let config = settings.transport.config();
        let opened =
            N::all(config).map_err(|error| self.lack.get_or_insert(error)).unwrap_or_default();
        for nic in opened.into_iter().take(MAX_NICS - self.nics.len()) {
            let worker = self.workers.get(self.nics.len()).clone();
            let started = (worker.enter(), start(nic, config, &self.stats)).1;
            match started {
                Ok((rail, mut info)) => {
                    let given = settings.nic_nodes.iter().rfind(|(name, _)| *name == info.name);
                    info.node = given.map(|(_, node)| *node).or(info.node);
                    info.name = printable(&info.name, MAX_NIC_NAME_LEN);
                    self.nics.push(Nic { rail, info, worker, outage: Notify::new() });
                }
                Err(error) => {
                    tracing::warn!(%error, "passing over a NIC");
                    self.lack.get_or_insert(error);
                }
            }
        }
    }

    /// One fabric's NICs, each with its place among all.
    pub fn of(&self, fabric: Fabric) -> impl Iterator<Item = (usize, &Nic)> {
        self.nics.iter().enumerate().filter(move |(_, nic)| nic.info.fabric == fabric)
    }

    /// Best first.
    pub fn fabrics(&self) -> Vec<Fabric> {
        let mut fabrics: Vec<_> = self.nics.iter().map(|nic| nic.info.fabric).collect();
        fabrics.dedup();
        fabrics
    }

    /// The size of the parts that all of a fabric's NICs can register.
    pub fn part_len(&self, fabric: Fabric) -> usize {
        let limits = self.of(fabric).map(|(_, nic)| nic.rail.max_region_size());
        let limit = limits.fold(self.max_region_size, usize::min).max(PAGE);
        // A part of huge pages must not end inside one.
        let unit = [1 << 30, 2 << 20].into_iter().find(|unit| *unit <= limit).unwrap_or(PAGE);
        limit - limit % unit
    }

    /// Closes every shared endpoint that existed at `time`. New ones are made when paths need them.
    pub async fn replace_endpoints(&self, time: Instant) -> Result<()> {
        let mut outcome = Ok(());
        for nic in &self.nics {
            outcome = outcome.and(nic.rail.replace_endpoint(time).await);
        }
        outcome
    }

    pub async fn shut_down(&self) -> Result<()> {
        self.replace_endpoints(Instant::now()).await
    }
}
