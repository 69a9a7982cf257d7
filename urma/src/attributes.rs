//! What a device can do, and the defaults that follow from it.

use std::fmt;

use crate::{TpType, TransportMode, sys};

/// A device's capabilities and ports, as they were when it was asked.
#[derive(Clone, Debug)]
#[doc(alias = "urma_device_attr_t")]
pub struct DeviceAttributes(pub(crate) sys::urma_device_attr_t);

macro_rules! limits {
    ($($(#[$doc:meta])* $name:ident = $field:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(&self) -> u32 {
            self.0.dev_cap.$field
        }
    )*};
}

impl DeviceAttributes {
    limits! {
        /// How many jetties it can have.
        max_jetties = max_jetty;
        /// How many jetties a group can have.
        max_group_size = max_jetty_in_jetty_grp;
        /// The greatest capacity of a completion queue.
        max_completions = max_jfc_depth;
        /// The greatest depth of a jetty or send queue.
        max_send_depth = max_jfs_depth;
        /// The greatest depth of a receive queue.
        max_recv_depth = max_jfr_depth;
        /// How many pieces a send or write can gather.
        max_send_sge = max_jfs_sge;
        /// How many pieces a receive can scatter to.
        max_recv_sge = max_jfr_sge;
        /// How many bytes a request can carry inline.
        max_inline_data = max_jfs_inline_len;
        /// The longest read, in bytes.
        max_read_size = max_read_size;
        /// The longest write, in bytes.
        max_write_size = max_write_size;
        /// How many interrupt vectors completion queues can use.
        completion_vectors = ceq_cnt;
    }

    /// The device's globally unique id.
    pub fn guid(&self) -> [u8; 16] {
        self.0.guid.raw
    }

    /// Its ports, in order.
    pub fn ports(&self) -> Vec<Port> {
        self.0.port_attr.iter().take(self.0.port_cnt.into()).copied().map(Port).collect()
    }

    /// Whether it has queues of this mode.
    pub fn supports(&self, mode: TransportMode) -> bool {
        self.0.dev_cap.trans_mode & mode as u16 != 0
    }

    /// The widest compare-and-swap in bytes, or 0 if it has none.
    pub fn max_compare_swap_size(&self) -> u32 {
        self.0.dev_cap.atomic_feat.cas() * self.0.dev_cap.max_cas_size
    }

    /// The widest fetch-and-add in bytes, or 0 if it has none.
    pub fn max_fetch_add_size(&self) -> u32 {
        self.0.dev_cap.atomic_feat.fetch_and_add() * self.0.dev_cap.max_fetch_and_add_size
    }

    /// The channels that it reports for `mode`, the default first.
    ///
    /// CTP comes before RTP because it works on every EID. Drivers that report nothing are taken to
    /// have RTP, and CTP if they set `ctp_en`.
    pub fn tp_types(&self, mode: TransportMode) -> Vec<TpType> {
        let cap = &self.0.dev_cap;
        let reported = match mode {
            TransportMode::Rm => cap.rm_tp_cap.value,
            TransportMode::Rc => cap.rc_tp_cap.value,
            TransportMode::Um => return vec![TpType::Utp],
        };
        let mut types = vec![TpType::Ctp, TpType::Rtp];
        types.retain(|&tp_type| match reported {
            0 => tp_type == TpType::Rtp || cap.feature.ctp_en() == 1,
            bits => bits & tp_type.bit() != 0,
        });
        // One that no service level carries is the last resort.
        types.sort_by_key(|&tp_type| self.priority_for(tp_type).is_none());
        types
    }

    /// The first priority whose service level carries `tp_type`. v25.12.0 reports none.
    pub fn priority_for(&self, tp_type: TpType) -> Option<u8> {
        let levels = &self.0.dev_cap.priority_info;
        levels.iter().position(|level| level.tp_type.value & tp_type.bit() != 0).map(|i| i as u8)
    }

    /// The longest send over `tp_type`, in bytes. `max_msg_size` overstates it.
    pub fn max_send_size(&self, tp_type: TpType) -> u32 {
        let limit = match tp_type {
            TpType::Ctp => 4096,
            TpType::Rtp => 65536,
            TpType::Utp => self.ports().iter().filter_map(Port::mtu).min().unwrap_or(4096),
        };
        self.0.dev_cap.max_msg_size.min(limit.into()) as u32
    }

    /// The C record, in today's layout whatever the library's.
    pub fn as_raw(&self) -> &sys::urma_device_attr_t {
        &self.0
    }
}

/// One of a device's ports.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "urma_port_attr_t")]
pub struct Port(sys::urma_port_attr_t);

impl Port {
    /// The state of its link.
    pub fn state(&self) -> PortState {
        match self.0.state {
            sys::URMA_PORT_DOWN => PortState::Down,
            sys::URMA_PORT_INIT => PortState::Init,
            sys::URMA_PORT_ARMED => PortState::Armed,
            sys::URMA_PORT_ACTIVE => PortState::Active,
            sys::URMA_PORT_ACTIVE_DEFER => PortState::ActiveDeferred,
            _ => PortState::Unknown,
        }
    }

    /// Whether it carries traffic.
    pub fn is_active(&self) -> bool {
        self.state() == PortState::Active
    }

    /// The MTU in force, in bytes.
    pub fn mtu(&self) -> Option<u32> {
        self.0.active_mtu.name().map(|_| 128 << self.0.active_mtu.0)
    }

    /// How many lanes are in use.
    pub fn lanes(&self) -> u32 {
        self.0.active_width.0
    }

    /// The speed that the driver reports, in Mbit/s.
    pub fn megabits_per_second(&self) -> Option<u32> {
        const SPEEDS: [u32; 14] = [
            10, 100, 1_000, 2_500, 5_000, 10_000, 14_000, 25_000, 40_000, 50_000, 100_000, 200_000,
            400_000, 800_000,
        ];
        SPEEDS.get(self.0.active_speed.0 as usize).copied()
    }
}

/// The state of a port's link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PortState {
    /// No link.
    Down,
    /// The link is up but not configured.
    Init,
    /// It is configured and about to become active.
    Armed,
    /// It carries traffic.
    Active,
    /// It was active, and is recovering from a link error.
    ActiveDeferred,
    /// The driver gave no state, or one that this release does not know.
    Unknown,
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
