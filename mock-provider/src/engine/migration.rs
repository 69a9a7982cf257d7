//! InfiniBand's automatic path migration.
//!
//! Every packet and acknowledgement shows how far its sender has come. So two ends arm each other only
//! through traffic, and one follows the other to the alternate path with the first packet on it.

use std::time::Duration;

use super::packet::Packet;
use super::{EventKind, QueueId, QueueState, State, trace};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Migration {
    /// It has never been asked to arm.
    #[default]
    Unused,
    /// It has an alternate path, and has not heard that the peer has one.
    Arming,
    Armed,
    Migrated,
}

impl Migration {
    /// In the order of their declaration.
    pub(super) const ALL: [Self; 4] = [Self::Unused, Self::Arming, Self::Armed, Self::Migrated];

    pub fn has_alternate(self) -> bool {
        matches!(self, Self::Arming | Self::Armed)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Alternate {
    pub port: u8,
    pub peer_device: u16,
    pub peer_port: u8,
    pub timeout: Option<Duration>,
}

impl State {
    /// Makes the alternate path of an armed queue its only one, and tells whether it was armed.
    pub fn migrate_path(&mut self, id: QueueId) -> bool {
        let config = &mut self.queues[id].config;
        if config.migration != Migration::Armed {
            return false;
        }
        let Alternate { port, peer_device, peer_port, timeout } = config.alternate;
        (config.migration, config.port, config.peer_port) = (Migration::Migrated, port, peer_port);
        config.retry.timeout = timeout;
        config.peer.iter_mut().for_each(|peer| peer.to.device = peer_device);
        let (events, owner) = (config.events, config.owner);
        trace!(self, "{owner} migrates to port {port}");
        self.raise(events, EventKind::PathMigrated, Some(owner));
        true
    }

    /// A queue has heard that its peer has an alternate path.
    pub(super) fn arm_path(&mut self, id: QueueId) {
        let migration = &mut self.queues[id].config.migration;
        if *migration == Migration::Arming {
            *migration = Migration::Armed;
        }
    }

    /// What the acknowledgement of a packet shows.
    #[cold]
    pub(super) fn migration_of_responder(&self, packet: &Packet) -> Migration {
        let responder = self.find_queue(packet.to.number);
        responder.map_or(Migration::Unused, |id| self.queues[id].config.migration)
    }

    /// Acts on what a packet shows of its sender, and tells whether it came by the right path.
    #[cold]
    pub(super) fn follow_migration(&mut self, packet: &Packet) -> bool {
        let Some(id) = self.find_queue(packet.to.number).filter(|&id| {
            let queue = &self.queues[id];
            queue.config.peer.is_some_and(|peer| peer.to == packet.from)
                && queue.config.device == packet.to.device
                && queue.state() != QueueState::Error
        }) else {
            return true;
        };
        if !self.port_is_up(packet.to.device, packet.to_port) {
            return false;
        }
        let config = &self.queues[id].config;
        if (packet.migration, config.migration) == (Migration::Migrated, Migration::Armed) {
            let Alternate { port, peer_device, .. } = config.alternate;
            if (port, peer_device) == (packet.to_port, packet.from.device) {
                return self.migrate_path(id);
            }
            self.raise(config.events, EventKind::PathMigrationFailed, Some(config.owner));
            return false;
        }
        if packet.to_port != config.port {
            return false;
        }
        if packet.migration.has_alternate() && config.migration.has_alternate() {
            self.arm_path(id);
            // Another process learns it from the reply.
            if packet.has(Packet::RELIABLE)
                && packet.link.is_none()
                && let Some(sender) = self.find_queue(packet.from.number)
            {
                self.arm_path(sender);
            }
        }
        true
    }
}
