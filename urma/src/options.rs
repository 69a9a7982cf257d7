//! The settings of a context.

use crate::{Eid, EidEntry, Error, ErrorKind, Result, TpType};

/// How [`Device::open_with`](crate::Device::open_with) opens a device.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ContextOptions {
    eid: Option<EidChoice>,
    pub(crate) tp_type: Option<TpType>,
    pub(crate) bonding: Option<(BondingMode, BondingLevel)>,
}

#[derive(Clone, Copy, Debug)]
enum EidChoice {
    Index(u32),
    Address(Eid),
}

impl ContextOptions {
    /// The first EID, the device's default channel, and a bonding device's default mode.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses the EID at this index of the device's table.
    pub fn eid_index(mut self, index: u32) -> Self {
        self.eid = Some(EidChoice::Index(index));
        self
    }

    /// Uses this EID, which the device must have.
    pub fn eid(mut self, eid: Eid) -> Self {
        self.eid = Some(EidChoice::Address(eid));
        self
    }

    /// Carries RM and RC over [`TpType::Ctp`] or [`TpType::Rtp`]. Priorities and the longest send
    /// follow from it.
    pub fn tp_type(mut self, tp_type: TpType) -> Self {
        self.tp_type = Some(tp_type);
        self
    }

    /// Sets how a bonding device uses its members. Other devices refuse to open with it.
    pub fn bonding(mut self, mode: BondingMode, level: BondingLevel) -> Self {
        self.bonding = Some((mode, level));
        self
    }

    pub(crate) fn choose_eid(&self, table: &[EidEntry]) -> Result<EidEntry> {
        let chosen = table.iter().find(|entry| match self.eid {
            None => true,
            Some(EidChoice::Index(index)) => entry.index == index,
            Some(EidChoice::Address(eid)) => entry.eid == eid,
        });
        chosen.copied().ok_or_else(|| {
            if table.is_empty() {
                return Error::new(ErrorKind::NoDevice, "open", "the device has no EID")
                    .with_cure("give it one with urma_admin");
            }
            let entries =
                table.iter().map(|entry| format!("{} (index {})", entry.eid, entry.index));
            Error::invalid("open", "the device has no such EID")
                .with_cure(format!("choose one of {}", entries.collect::<Vec<_>>().join(", ")))
        })
    }
}

/// How a bonding device uses its members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BondingMode {
    /// One member carries everything. This is the default.
    Standalone = 0,
    /// One member carries everything, and another takes over if it fails.
    ActiveBackup = 1,
    /// All members share the traffic, so requests complete in any order.
    Balance = 2,
}

/// What a bonding device's members are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BondingLevel {
    /// I/O dies, by their primary EIDs, which carry CTP only.
    IoDie = 0,
    /// Ports. This is the default.
    Port = 1,
}
