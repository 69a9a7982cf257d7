//! Making and ending connections.

use std::time::Duration;

use ibverbs_sys::rdma_cm_event_type as Type;
use libc::{ECONNREFUSED, ECONNRESET, EINVAL, ETIMEDOUT};

use super::directory::Claim;
use super::exchange::Link;
use super::message::{Kind, Message, Offer};
use super::state::{Event, Phase, Route, State, Timer};
use super::{Key, Outcome};

// InfiniBand's reasons for a rejection.
const TIMED_OUT: i32 = 4;
const NO_LISTENER: i32 = 8;
pub(super) const BY_CONSUMER: i32 = 28;
pub(super) const VENDOR_OPTION: i32 = 35;

/// How long a disconnection waits for the peer's program to answer.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const TIME_WAIT: Duration = Duration::from_secs(1);
/// A request waits about a second in all for another process to listen. Real setup is slow enough
/// that programs, perftest among them, tell their client to start just before they do.
const REPEATS: u32 = 10;

impl State {
    /// Checks private data against the room in its message, which the peer gets in full.
    fn fit(&self, key: Key, kind: Kind, mut data: Vec<u8>) -> Outcome<Vec<u8>> {
        let room = match (kind, self.id(key)?.is_datagram()) {
            _ if self.is_iwarp(key) => data.len(),
            (Kind::Request, false) => 56,
            (Kind::Request, true) => 180,
            (Kind::Reply, false) => 196,
            (_, false) => 148,
            (_, true) => 136,
        };
        if data.len() > room {
            return Err(EINVAL);
        }
        data.resize(room, 0);
        Ok(data)
    }

    fn expect_phase(&self, key: Key, phases: &[Phase]) -> Outcome {
        if phases.contains(&self.id(key)?.phase) { Ok(()) } else { Err(EINVAL) }
    }

    /// Enters `phase` and tells the peer. Over a broken link, the attempt times out at once.
    fn send(&mut self, key: Key, phase: Phase, kind: Kind, reason: i32, offer: Offer) -> Outcome {
        let id = self.id_mut(key)?;
        id.phase = phase;
        let (Some(route), Some(source), Some(destination), Some(from), Some(to)) =
            (id.route, id.local, id.remote, id.place, id.remote_place)
        else {
            return Err(EINVAL);
        };
        let (connection, from_active, space) = (route.connection, !id.is_passive, id.space.0);
        if self.host.can_reach(from.device, to.device) {
            let message = Message {
                kind,
                connection,
                from_active,
                space,
                source,
                destination,
                reason,
                offer,
            };
            self.transmit(route.link, message);
        } else if matches!(kind, Kind::Request | Kind::Reply | Kind::Disconnect) {
            self.time_out(key);
        }
        Ok(())
    }

    fn signal(&mut self, key: Key, phase: Phase, kind: Kind) -> Outcome {
        self.send(key, phase, kind, 0, Offer::default())
    }

    fn transmit(&mut self, link: Option<Link>, message: Message) {
        match (link, &mut self.exchange) {
            (Some(link), Some(exchange)) => exchange.send(link, &message),
            _ => self.receive(None, message),
        }
    }

    /// The process that has the target's port, unless that is this one, or none.
    fn link_for(&mut self, key: Key) -> Option<Link> {
        let id = self.ids.get(&key)?;
        let claim = Claim::new(id.space.0, id.remote?, Some(id.remote_place?.device), false);
        let exchange = self.exchange.as_mut()?;
        exchange.link_to(exchange.directory.holder(&claim)?)
    }

    fn make_offer(&mut self, key: Key, kind: Kind, mut offer: Offer) -> Outcome<Offer> {
        offer.data = self.fit(key, kind, offer.data)?;
        let ours = &mut self.id_mut(key)?.ours;
        *ours = Offer {
            psn: ours.psn,
            ece: ours.ece,
            retry_count: offer.retry_count.min(7),
            rnr_retry_count: offer.rnr_retry_count.min(7),
            ..offer
        };
        Ok(ours.clone())
    }

    pub fn connect(&mut self, key: Key, offer: Offer) -> Outcome {
        self.expect_phase(key, &[Phase::RouteResolved])?;
        self.make_offer(key, Kind::Request, offer)?;
        self.send_request(key)
    }

    fn send_request(&mut self, key: Key) -> Outcome {
        let offer = self.id(key)?.ours.clone();
        self.id_mut(key)?.route = Some(Route { link: self.link_for(key), connection: key });
        self.send(key, Phase::RequestSent, Kind::Request, 0, offer)
    }

    pub fn accept(&mut self, key: Key, offer: Offer) -> Outcome {
        self.expect_phase(key, &[Phase::RequestReceived])?;
        let offer = self.make_offer(key, Kind::Reply, offer)?;
        if self.is_iwarp(key) {
            self.start_iwarp_queue_pair(key)?;
        }
        let phase = if self.id(key)?.is_datagram() { Phase::Finished } else { Phase::ReplySent };
        self.send(key, phase, Kind::Reply, 0, offer)
    }

    pub fn establish(&mut self, key: Key) -> Outcome {
        self.expect_phase(key, &[Phase::ReplyReceived])?;
        self.signal(key, Phase::Established, Kind::Ready)
    }

    /// The first message has overtaken the peer's confirmation.
    pub fn notify(&mut self, key: Key) -> Outcome {
        match self.id(key)?.phase {
            Phase::ReplySent => {
                self.enter(key, Phase::Established, Type::RDMA_CM_EVENT_ESTABLISHED, 0, None);
                Ok(())
            }
            Phase::Established => Err(libc::EISCONN),
            _ => Err(EINVAL),
        }
    }

    pub fn reject(&mut self, key: Key, reason: i32, data: Vec<u8>) -> Outcome {
        use Phase::*;
        self.expect_phase(key, &[RequestSent, RequestReceived, ReplySent, ReplyReceived])?;
        let offer = Offer { data: self.fit(key, Kind::Reject, data)?, ..Offer::default() };
        self.send(key, Finished, Kind::Reject, reason, offer)
    }

    pub fn disconnect(&mut self, key: Key) -> Outcome {
        let id = self.id(key)?;
        match id.phase {
            _ if id.route.is_none() => Err(EINVAL),
            Phase::Established => {
                self.stop_iwarp_queue_pair(key);
                self.set_timer(key, DISCONNECT_TIMEOUT, Timer::GiveUpDisconnecting);
                self.signal(key, Phase::DisconnectSent, Kind::Disconnect)
            }
            Phase::DisconnectReceived => {
                self.set_timer(key, TIME_WAIT, Timer::TimeWait);
                self.signal(key, Phase::Disconnected, Kind::Disconnected)
            }
            _ => Ok(()),
        }
    }

    /// Tells the peer that an identifier is going, whatever it was doing.
    pub fn abandon(&mut self, key: Key) {
        _ = match self.id(key).map(|id| id.phase) {
            Ok(Phase::RequestSent) => self.reject(key, TIMED_OUT, Vec::new()),
            Ok(Phase::Established | Phase::DisconnectReceived) => self.disconnect(key),
            _ => self.reject(key, BY_CONSUMER, Vec::new()),
        };
    }

    fn enter(&mut self, key: Key, phase: Phase, kind: Type, status: i32, offer: Option<Offer>) {
        if let Ok(id) = self.id_mut(key) {
            id.phase = phase;
            self.raise(Event { offer: offer.unwrap_or_default(), ..Event::new(key, kind, status) });
        }
    }

    pub fn receive(&mut self, link: Option<Link>, message: Message) {
        let route = Route { link, connection: message.connection };
        if message.kind == Kind::Request {
            if self.admit(route, &message).is_none() {
                let (kind, offer) = (Kind::Reject, Offer::default());
                let refusal =
                    Message { kind, from_active: false, reason: NO_LISTENER, offer, ..message };
                self.transmit(link, refusal);
            }
            return;
        }
        let key = match message.from_active {
            true => self.passive_ends.get(&route).copied(),
            false => Some(message.connection),
        };
        if let Some(key) = key.filter(|&key| self.id(key).is_ok_and(|id| id.route == Some(route))) {
            _ = self.advance(key, message);
        }
    }

    fn admit(&mut self, route: Route, request: &Message) -> Option<()> {
        let listener = self.listener_for(request.space, request.destination)?;
        let devices = self.devices().ok()?;
        let places =
            (devices.locate(request.destination.ip())?, devices.locate(request.source.ip())?);
        let parent = self.ids.get(&listener)?;
        let inherited = (parent.type_of_service, parent.ack_timeout);
        let key = self.create_id(parent.channel, parent.space, parent.qp_type);
        let id = self.ids.get_mut(&key)?;
        (id.type_of_service, id.ack_timeout) = inherited;
        (id.local, id.remote) = (Some(request.destination), Some(request.source));
        (id.place, id.remote_place) = (Some(places.0), Some(places.1));
        (id.phase, id.is_passive, id.route) = (Phase::RequestReceived, true, Some(route));
        id.theirs = request.offer.clone();
        self.passive_ends.insert(route, key);
        let event = Event::new(key, Type::RDMA_CM_EVENT_CONNECT_REQUEST, 0);
        self.raise(Event { listener: Some(listener), offer: request.offer.clone(), ..event });
        Some(())
    }

    fn advance(&mut self, key: Key, Message { kind, reason, offer, .. }: Message) -> Outcome {
        use Phase::*;
        let (is_iwarp, is_patient) = (self.is_iwarp(key), self.host.races_other_processes());
        let id = self.id_mut(key)?;
        let is_datagram = id.is_datagram();
        match (kind, id.phase) {
            (Kind::Reply, RequestSent) => {
                id.theirs = offer.clone();
                if is_datagram {
                    self.enter(key, Finished, Type::RDMA_CM_EVENT_ESTABLISHED, 0, Some(offer));
                } else if !is_iwarp {
                    self.enter(
                        key,
                        ReplyReceived,
                        Type::RDMA_CM_EVENT_CONNECT_RESPONSE,
                        0,
                        Some(offer),
                    );
                } else {
                    id.phase = ReplyReceived;
                    if let Err(errno) = self.start_iwarp_queue_pair(key) {
                        self.abandon(key);
                        self.enter(key, Finished, Type::RDMA_CM_EVENT_CONNECT_ERROR, -errno, None);
                        return Ok(());
                    }
                    self.enter(key, ReplyReceived, Type::RDMA_CM_EVENT_ESTABLISHED, 0, Some(offer));
                    self.establish(key)?;
                }
            }
            (Kind::Reject, RequestSent)
                if reason == NO_LISTENER && is_patient && id.repeats < REPEATS =>
            {
                let pause = Duration::from_millis(1 << id.repeats);
                (id.repeats, id.route) =
                    (id.repeats + 1, Some(Route { link: None, connection: key }));
                self.set_timer(key, pause, Timer::RepeatRequest);
            }
            (Kind::Ready, ReplySent) => self.notify(key)?,
            (Kind::Reject, RequestSent) if is_datagram => {
                // A lookup's statuses: the service is unknown, or has refused.
                let status = if reason == NO_LISTENER { 1 } else { 2 };
                self.enter(key, Finished, Type::RDMA_CM_EVENT_UNREACHABLE, status, Some(offer));
            }
            (Kind::Reject, RequestSent | RequestReceived | ReplySent | ReplyReceived)
                if !is_datagram =>
            {
                let status = match reason {
                    _ if !is_iwarp => reason,
                    TIMED_OUT => -ECONNRESET,
                    _ => -ECONNREFUSED,
                };
                self.enter(key, Finished, Type::RDMA_CM_EVENT_REJECTED, status, Some(offer));
            }
            (Kind::Disconnect, Established | ReplySent | ReplyReceived) => {
                self.stop_iwarp_queue_pair(key);
                self.enter(key, DisconnectReceived, Type::RDMA_CM_EVENT_DISCONNECTED, 0, None);
                if is_iwarp {
                    self.disconnect(key)?;
                }
            }
            (Kind::Disconnect | Kind::Disconnected, DisconnectSent) => self.end(key, 0),
            _ => {}
        }
        Ok(())
    }

    fn end(&mut self, key: Key, status: i32) {
        self.enter(key, Phase::Disconnected, Type::RDMA_CM_EVENT_DISCONNECTED, status, None);
        self.set_timer(key, TIME_WAIT, Timer::TimeWait);
    }

    fn time_out(&mut self, key: Key) {
        match self.id(key).map(|id| id.phase) {
            Ok(Phase::DisconnectSent) => self.end(key, -ETIMEDOUT),
            Ok(Phase::RequestSent | Phase::ReplySent) => {
                self.enter(key, Phase::Finished, Type::RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT, None);
            }
            _ => {}
        }
    }

    /// Says for a process that has ended what its kernel would.
    pub fn lose(&mut self, link: Link) {
        let affected =
            self.ids.iter().filter(|(_, id)| id.route.is_some_and(|it| it.link == Some(link)));
        let farewells: Vec<_> = affected
            .filter_map(|(&key, id)| {
                let kind = match id.phase {
                    Phase::Established | Phase::DisconnectSent => Kind::Disconnect,
                    _ => Kind::Reject,
                };
                let message = Message {
                    kind,
                    connection: id.route?.connection,
                    from_active: id.is_passive,
                    space: id.space.0,
                    source: id.remote?,
                    destination: id.local?,
                    reason: if id.is_passive { TIMED_OUT } else { BY_CONSUMER },
                    offer: Offer::default(),
                };
                Some((key, message))
            })
            .collect();
        for (key, message) in farewells {
            _ = self.advance(key, message);
        }
    }

    fn set_timer(&mut self, key: Key, delay: Duration, timer: Timer) {
        if !self.is_iwarp(key) || timer == Timer::RepeatRequest {
            self.timers.insert((self.host.now() + delay, key, timer));
            self.set_alarm();
        }
    }

    /// Has the thread woken for the first timer. Without a thread, a fetch still fires it.
    fn set_alarm(&mut self) {
        let Some(&(due, ..)) = self.timers.first() else { return };
        let now = self.host.now();
        if self.alarm.is_none_or(|alarm| alarm <= now || due < alarm)
            && let Ok(bell) = self.service()
        {
            self.alarm = Some(due);
            self.host.ring_after(due.saturating_sub(now), &bell);
        }
    }

    /// Fires the timers that are due.
    pub fn expire(&mut self) {
        while let Some(&(due, key, timer)) = self.timers.first() {
            if due > self.host.now() {
                return self.set_alarm();
            }
            self.timers.pop_first();
            match timer {
                Timer::RepeatRequest if self.expect_phase(key, &[Phase::RequestSent]).is_ok() => {
                    _ = self.send_request(key)
                }
                Timer::RepeatRequest => {}
                Timer::TimeWait => {
                    self.raise(Event::new(key, Type::RDMA_CM_EVENT_TIMEWAIT_EXIT, 0))
                }
                Timer::GiveUpDisconnecting => self.time_out(key),
            }
        }
    }
}
