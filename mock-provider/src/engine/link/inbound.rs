//! The responder's side of a link.

use std::collections::VecDeque;

use super::ring::CHUNK;
use super::wire::{self, Answer, Reply};
use super::{BATCH, Link, LinkId, block_of};
use crate::engine::packet::{Packet, Payload, Verdict};
use crate::engine::receive::Waiter;
use crate::engine::span::{self, Span};
use crate::engine::{Map, Migration, Op, State};

#[derive(Default)]
pub(super) struct Inbound {
    /// The attempt of each requester that has been refused.
    pub refused: Map<u32, u32>,
    /// How much of the read at the head of the ring has been answered.
    answered: u32,
    /// An acknowledgement that the next request's may make needless.
    done: Option<Reply>,
    /// Requests to tell of a receive, as soon as there is room.
    ready: VecDeque<Waiter>,
    wrote: bool,
    pub is_streaming: bool,
}

impl Link {
    /// Whether a packet comes after a refused one.
    #[inline(always)]
    fn ignores(&mut self, packet: &Packet) -> bool {
        let refused = &mut self.inbound.refused;
        if refused.is_empty() {
            return false;
        }
        let ignored = refused.get(&packet.from.number) == Some(&packet.attempt);
        if !ignored {
            refused.remove(&packet.from.number);
        }
        ignored
    }

    #[inline(always)]
    fn write(&mut self, reply: Reply, bytes: Span) {
        let fill = |to| self.bulk.fill(&[bytes], 0, to);
        self.channel.writer.push(&reply.encode(), bytes.length as u32, fill);
        self.inbound.wrote = true;
    }

    #[inline(always)]
    fn write_done(&mut self) {
        if let Some(reply) = self.inbound.done.take() {
            self.write(reply, Span::EMPTY);
        }
    }

    /// Answers a reliable packet, and tells whether that is the end of it.
    #[inline(always)]
    pub(super) fn reply(&mut self, packet: &Packet, verdict: Verdict) -> bool {
        let same =
            |done: Reply| (done.number, done.attempt) == (packet.from.number, packet.attempt);
        if !matches!(verdict, Verdict::Accepted) || !self.inbound.done.is_some_and(same) {
            self.write_done();
        }
        self.inbound.answered = 0;
        match verdict {
            Verdict::Accepted if !packet.is_last() => {}
            Verdict::Accepted => self.inbound.done = Some(Reply::to(packet, Answer::Done)),
            Verdict::Value(value) => {
                let value = Span::of(&value[..value.len().min(packet.total as usize)]);
                self.write(Reply::to(packet, Answer::Fetched(0)), value);
            }
            Verdict::Data(all) => {
                let part = span::cut(&[all], packet.offset as usize, CHUNK as usize).next();
                self.write(
                    Reply::to(packet, Answer::Fetched(packet.offset)),
                    part.unwrap_or(Span::EMPTY),
                );
                if packet.total - packet.offset > CHUNK {
                    self.inbound.answered = packet.offset + CHUNK;
                }
            }
            _ => {
                self.inbound.refused.insert(packet.from.number, packet.attempt);
                self.write(Reply::to(packet, Answer::Refused(verdict)), Span::EMPTY);
            }
        }
        self.inbound.answered == 0
    }

    /// Writes what is owed, and lets the requester know.
    #[inline(always)]
    fn flush(&mut self) {
        self.write_done();
        while let Some(&Waiter { from, sequence, .. }) = self.inbound.ready.front()
            && self.has_room(0)
        {
            self.inbound.ready.pop_front();
            self.write(
                Reply { number: from, attempt: 0, sequence, answer: Answer::Ready, arms: false },
                Span::EMPTY,
            );
        }
        self.channel.signal(std::mem::take(&mut self.inbound.wrote));
    }
}

impl State {
    /// Carries out a batch of requests, and tells whether it was a full one.
    pub(super) fn take_requests(&mut self, id: LinkId) -> bool {
        let (mut records, mut bytes) = BATCH;
        let link = &mut self.network.links[id];
        link.wanted = None;
        link.channel.writer.expect_to_write();
        self.network.serving = Some(id);
        while records > 0
            && bytes > 0
            && self.network.links[id].channel.reader.has_record()
            && let Some((count, moved)) =
                self.take_messages(id, records).or_else(|| Some((1, self.take_request(id)?)))
        {
            (records, bytes) = (records - count, bytes.saturating_sub(moved));
        }
        self.network.serving = None;
        let (link, is_full) = (&mut self.network.links[id], records == 0 || bytes == 0);
        link.flush();
        if link.inbound.is_streaming && !is_full && self.schedule.armed == 0 {
            link.pace.let_requests_gather();
        }
        is_full
    }

    /// Takes the request at the head of a link if there is room to answer it, and gives the number of
    /// bytes that it moved.
    #[inline(never)]
    fn take_request(&mut self, id: LinkId) -> Option<usize> {
        let link = &mut self.network.links[id];
        let record = link.channel.reader.peek().and_then(|(header, bytes)| {
            let packet = wire::decode_request(&header, bytes.length as u32)?;
            (block_of(packet.to.number) == link.block).then_some((packet, bytes))
        });
        let Some((mut packet, bytes)) = record else {
            link.sever();
            return None;
        };
        packet.link = Some(id);
        link.inbound.is_streaming = packet.has(Packet::STREAMING);
        let mut answer = 0;
        if packet.op == Op::Read {
            // Each part checks the key afresh, so a deregistration stops the rest.
            packet.offset = link.inbound.answered.min(packet.total);
            answer = (packet.total - packet.offset).min(CHUNK);
        }
        let mut finished = true;
        if !packet.has(Packet::RELIABLE) {
            let accepted = matches!(self.respond_to_foreign(&packet, bytes), Verdict::Accepted);
            self.counters.dropped += u64::from(!accepted && packet.offset == 0);
        } else if !link.ignores(&packet) {
            link.has_room(answer).then_some(())?;
            let verdict = self.respond_to_foreign(&packet, bytes);
            if packet.migration != Migration::Unused {
                packet.migration = self.migration_of_responder(&packet);
            }
            finished = self.network.links[id].reply(&packet, verdict);
        }
        if finished {
            self.network.links[id].channel.reader.pop(bytes);
        }
        Some((packet.length + answer) as usize)
    }

    #[inline(always)]
    fn respond_to_foreign(&mut self, packet: &Packet, bytes: Span) -> Verdict {
        if packet.has(Packet::GROUP) {
            let mut group = [0; 16];
            span::copy(&[bytes], 0, &[Span::of_mut(&mut group)], 0, 16);
            let payload = Payload { spans: &[bytes], offset: 16 };
            self.deliver_to_group(u128::from_le_bytes(group), *packet, payload);
            Verdict::Accepted
        } else if self.has_faults() && self.is_partitioned(packet.from.device, packet.to.device) {
            Verdict::Silence
        } else {
            self.respond(packet, Payload { spans: &[bytes], offset: 0 })
        }
    }

    /// Tells another process that its request may try again.
    pub(in crate::engine) fn wake_foreign(&mut self, id: LinkId, waiter: Waiter) {
        let Some(link) = self.network.links.get_mut(id) else { return };
        link.inbound.ready.push_back(waiter);
        // The request being served has been promised the room for its answer.
        if self.network.serving != Some(id) {
            link.flush();
        }
    }
}
