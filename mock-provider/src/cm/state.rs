//! A manager's identifiers, channels and events: what the kernel keeps for the real library.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ffi::c_void;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ibverbs_sys::*;

use super::devices::{Device, Devices, Place};
use super::exchange::{Exchange, Link};
use super::handle::Handle;
use super::host::{ChannelKind, Counted, IdKind};
use super::message::Offer;
use super::service::Service;
use super::{Host, Key, Manager, Outcome, errno_of};
use crate::engine::os::Bell;

/// How many destroyed records keep their addresses, so that a late use is recognised.
const QUARANTINE: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    Disconnected,
    /// Rejected or unreachable, or a datagram lookup that has been answered.
    Finished,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    RepeatRequest,
    GiveUpDisconnecting,
    TimeWait,
}

#[repr(C)]
#[derive(Default)]
pub(super) struct IdRecord {
    pub id: rdma_cm_id,
    pub path: ibv_sa_path_rec,
}

#[repr(C)]
pub(super) struct EventRecord {
    pub event: rdma_cm_event,
    pub data: [u8; 256],
}

/// The other end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Route {
    /// `None` within this manager.
    pub link: Option<Link>,
    pub connection: Key,
}

/// A multicast group that an identifier has joined.
#[derive(Clone, Copy)]
pub(super) struct Membership {
    pub address: IpAddr,
    pub context: *mut c_void,
    pub send_only: bool,
    pub attached: bool,
}

pub(super) struct Id {
    pub record: Handle<IdRecord>,
    pub channel: Key,
    /// It owns its channel, and its calls wait for their events.
    pub is_synchronous: bool,
    pub space: rdma_port_space,
    pub qp_type: ibv_qp_type,
    pub phase: Phase,
    pub local: Option<SocketAddr>,
    pub remote: Option<SocketAddr>,
    pub place: Option<Place>,
    pub remote_place: Option<Place>,
    pub route: Option<Route>,
    pub is_passive: bool,
    /// Set once the program has been given its address.
    pub known: Option<Counted<IdKind>>,
    pub ours: Offer,
    pub theirs: Offer,
    pub type_of_service: u8,
    pub ack_timeout: Option<u8>,
    pub reuses_address: bool,
    pub is_ipv6_only: bool,
    pub unacknowledged: usize,
    /// How often its request has found no listener.
    pub repeats: u32,
    /// For the queue pairs of a listening endpoint's requests.
    pub template: Option<ibv_qp_init_attr>,
    pub groups: Vec<Membership>,
}

// SAFETY: the pointers are the program's, and are only handed back to it or to the library.
unsafe impl Send for Id {}

impl Id {
    pub fn raw(&self) -> *mut rdma_cm_id {
        self.record.as_ptr().cast()
    }

    pub fn is_datagram(&self) -> bool {
        self.qp_type == ibv_qp_type::IBV_QPT_UD
    }
}

pub(super) struct Event {
    pub id: Key,
    pub kind: rdma_cm_event_type,
    pub status: i32,
    pub listener: Option<Key>,
    pub offer: Offer,
    pub group: Option<IpAddr>,
}

impl Event {
    pub fn new(id: Key, kind: rdma_cm_event_type, status: i32) -> Self {
        Self { id, kind, status, listener: None, offer: Offer::default(), group: None }
    }
}

pub(super) struct Channel {
    pub record: Handle<rdma_event_channel>,
    /// Readable exactly while the queue is not empty.
    pub bell: Arc<Bell>,
    /// Set unless it is the private channel of a synchronous identifier.
    pub known: Option<Counted<ChannelKind>>,
    queue: VecDeque<Event>,
}

impl Channel {
    pub fn push(&mut self, event: Event) {
        self.queue.push_back(event);
        self.bell.ring();
    }

    pub fn pop(&mut self) -> Option<Event> {
        let event = self.queue.pop_front()?;
        if self.queue.is_empty() {
            self.bell.silence();
        }
        Some(event)
    }

    pub fn extract(&mut self, wanted: impl Fn(&Event) -> bool) -> VecDeque<Event> {
        if !self.queue.iter().any(&wanted) {
            return VecDeque::new();
        }
        let (taken, kept) = self.queue.drain(..).partition(wanted);
        self.queue = kept;
        if self.queue.is_empty() {
            self.bell.silence();
        }
        taken
    }
}

pub(super) struct State {
    pub owner: Weak<Manager>,
    pub host: Host,
    pub devices: Option<Devices>,
    pub exchange: Option<Exchange>,
    pub service: Option<Service>,
    pub ids: BTreeMap<Key, Id>,
    pub channels: BTreeMap<Key, Channel>,
    /// Events that await acknowledgement, each with the identifier whose destruction it holds up.
    pub fetched: BTreeMap<Key, (Handle<EventRecord>, Key)>,
    /// The identifiers bound to each port of each port space.
    pub ports: HashMap<(u32, u16), Vec<Key>>,
    pub next_port: u16,
    pub passive_ends: HashMap<Route, Key>,
    pub timers: BTreeSet<(Duration, Key, Timer)>,
    /// When the thread will next be woken for them.
    pub alarm: Option<Duration>,
    quarantine: VecDeque<Box<dyn Any + Send>>,
    last_key: Key,
}

impl State {
    pub fn new(owner: Weak<Manager>, host: Host) -> Self {
        Self {
            owner,
            host,
            devices: None,
            exchange: None,
            service: None,
            ids: BTreeMap::new(),
            channels: BTreeMap::new(),
            fetched: BTreeMap::new(),
            ports: HashMap::new(),
            next_port: 0,
            passive_ends: HashMap::new(),
            timers: BTreeSet::new(),
            alarm: None,
            quarantine: VecDeque::new(),
            last_key: 0,
        }
    }

    /// Opens the devices, and joins the other processes, on first use.
    pub fn start(&mut self) -> Outcome<&Devices> {
        if self.devices.is_none() {
            if let (None, Some(folder)) = (&self.exchange, self.host.clone().folder()) {
                let bell = self.service()?;
                self.exchange = Some(Exchange::join(folder, bell.clone()).map_err(errno_of)?);
                bell.ring();
            }
            self.devices = Some(Devices::open(&self.host)?);
        }
        self.devices()
    }

    pub fn devices(&self) -> Outcome<&Devices> {
        self.devices.as_ref().ok_or(libc::ENODEV)
    }

    pub fn id(&self, key: Key) -> Outcome<&Id> {
        self.ids.get(&key).ok_or(libc::EINVAL)
    }

    pub fn id_mut(&mut self, key: Key) -> Outcome<&mut Id> {
        self.ids.get_mut(&key).ok_or(libc::EINVAL)
    }

    pub fn device_of(&self, key: Key) -> Outcome<&Device> {
        Ok(&self.devices()?.all[self.id(key)?.place.ok_or(libc::EINVAL)?.device])
    }

    pub fn is_iwarp(&self, key: Key) -> bool {
        self.device_of(key).is_ok_and(|device| device.is_iwarp)
    }

    pub fn new_key(&mut self) -> Key {
        self.last_key += 1;
        self.last_key
    }

    pub fn retire<T: 'static>(&mut self, record: Handle<T>) {
        if self.quarantine.len() == QUARANTINE {
            self.quarantine.pop_front();
        }
        self.quarantine.push_back(Box::new(record));
    }

    pub fn create_channel(&mut self) -> Outcome<Key> {
        self.start()?;
        let (key, bell) = (self.new_key(), Arc::new(Bell::new().map_err(errno_of)?));
        let record = Handle::new(rdma_event_channel { fd: bell.fd() }, &self.owner, key);
        self.channels.insert(key, Channel { record, bell, known: None, queue: VecDeque::new() });
        Ok(key)
    }

    pub fn destroy_channel(&mut self, key: Key) {
        if let Some(channel) = self.channels.remove(&key) {
            self.retire(channel.record);
        }
    }

    pub fn create_id(&mut self, channel: Key, space: rdma_port_space, qp_type: ibv_qp_type) -> Key {
        let key = self.new_key();
        let id = rdma_cm_id { ps: space, qp_type, ..Default::default() };
        let id = Id {
            record: Handle::new(IdRecord { id, ..Default::default() }, &self.owner, key),
            channel,
            is_synchronous: false,
            space,
            qp_type,
            phase: Phase::Idle,
            local: None,
            remote: None,
            place: None,
            remote_place: None,
            route: None,
            is_passive: false,
            known: None,
            ours: Offer { psn: (key as u32).wrapping_mul(0x9e37) & 0xff_ffff, ..Offer::default() },
            theirs: Offer::default(),
            type_of_service: 0,
            ack_timeout: None,
            reuses_address: false,
            is_ipv6_only: false,
            unacknowledged: 0,
            repeats: 0,
            template: None,
            groups: Vec::new(),
        };
        self.ids.insert(key, id);
        key
    }

    /// Removes an identifier, with its queued events and the requests that nobody fetched from it.
    pub fn destroy_id(&mut self, key: Key) {
        self.abandon(key);
        self.unbind(key);
        let queued = self.take_events(key);
        let Some(id) = self.ids.remove(&key) else { return };
        for request in queued.iter().filter(|event| event.listener == Some(key)) {
            self.destroy_id(request.id);
        }
        if let Some(route) = id.route.filter(|_| id.is_passive) {
            self.passive_ends.remove(&route);
        }
        if id.is_synchronous {
            self.destroy_channel(id.channel);
        }
        self.retire(id.record);
    }

    /// Takes the queued events of an identifier, and of the requests that wait on it.
    fn take_events(&mut self, key: Key) -> VecDeque<Event> {
        let Some(channel) = self.ids.get(&key).and_then(|id| self.channels.get_mut(&id.channel))
        else {
            return VecDeque::new();
        };
        let mut events = channel.extract(|event| event.id == key || event.listener == Some(key));
        let requests: BTreeSet<Key> = events.iter().map(|event| event.id).collect();
        events.extend(channel.extract(|event| requests.contains(&event.id)));
        events
    }

    /// Moves an identifier to `channel`, or to one of its own.
    pub fn migrate(&mut self, key: Key, channel: Option<Key>) -> Outcome {
        let new = channel.map_or_else(|| self.create_channel(), Ok)?;
        let events = self.take_events(key);
        let id = self.id_mut(key)?;
        let old = std::mem::replace(&mut id.channel, new);
        if std::mem::replace(&mut id.is_synchronous, channel.is_none()) {
            self.destroy_channel(old);
        }
        for event in events {
            self.id_mut(event.id)?.channel = new;
            self.raise(event);
        }
        Ok(())
    }

    pub fn raise(&mut self, event: Event) {
        let channel = self.ids.get(&event.id).and_then(|id| self.channels.get_mut(&id.channel));
        if let Some(channel) = channel {
            channel.push(event);
        }
    }
}
