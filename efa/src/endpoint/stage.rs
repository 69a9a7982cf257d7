//! Checking requests and taking them into the ledger. The provider checks next to nothing.

use std::ptr::{null_mut, with_exposed_provenance_mut};

use efa_sys::*;
use verbs_core::provider::{AnyOperand, Request};

use super::work::{Order, Verb, Work};
use super::{CompletionLevel, Endpoint, RecvOptions, SendOptions};
use crate::domain::Scratch;
use crate::{Access, Error, ErrorKind, Operation, Peer, Refused, RemoteSlice, Result};

/// A checked request that lacks only its local memory.
pub(super) struct Plan {
    pub request: Request,
    pub order: Order,
}

#[cold]
pub(super) fn unsupported(what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, "post", format!("this device has no {what}"))
}

impl Endpoint {
    #[inline(always)]
    pub(super) fn can_reach(&self, peer: &Peer) -> bool {
        peer.0.endpoint == self.id() && !peer.is_stale()
    }

    #[inline(always)]
    fn check_peer(&self, peer: &Peer) -> Result<()> {
        #[cold]
        fn why_not(is_ours: bool) -> Error {
            match is_ours {
                true => Error::new(ErrorKind::Unreachable, "post", "the peer has restarted")
                    .with_cure("use the peer that was added from its new descriptor"),
                false => {
                    Error::new(ErrorKind::WrongDomain, "post", "the peer is another endpoint's")
                }
            }
        }
        if self.can_reach(peer) { Ok(()) } else { Err(why_not(peer.0.endpoint == self.id())) }
    }

    /// A request that keeps `peer` in the address vector, and completes on its connection.
    #[inline(always)]
    pub(super) fn request_to(
        peer: &Peer,
        operation: Operation,
        tag: u64,
        max_len: usize,
    ) -> Request {
        Request {
            max_len: max_len as u32,
            connection: peer.id(),
            keep: [Some(peer.0.clone()), None],
            ..Request::new(operation, tag)
        }
    }

    #[inline(always)]
    fn order(
        &self,
        peer: &Peer,
        verb: Verb,
        options: &SendOptions,
        usual: CompletionLevel,
    ) -> Result<Order> {
        self.check_peer(peer)?;
        let mut flags = match options.level.unwrap_or(usual) {
            CompletionLevel::Transmit => FI_TRANSMIT_COMPLETE,
            CompletionLevel::Delivery => FI_DELIVERY_COMPLETE,
        };
        if options.immediate.is_some() {
            if !self.limits.immediate {
                return Err(unsupported("immediate data"));
            }
            flags |= FI_REMOTE_CQ_DATA;
        }
        Ok(Order { verb, peer: peer.0.index, flags, data: options.immediate.unwrap_or(0).into() })
    }

    #[inline(always)]
    pub(super) fn plan_send(&self, peer: &Peer, tag: u64, options: &SendOptions) -> Result<Plan> {
        let verb = match options.match_bits {
            None => Verb::Send,
            Some(bits) if self.limits.matching => Verb::TaggedSend { bits },
            Some(_) => return Err(unsupported("tagged messages")),
        };
        let order = self.order(peer, verb, options, CompletionLevel::Transmit)?;
        let request = Self::request_to(peer, Operation::Send, tag, self.limits.max_message_len);
        Ok(Plan { request, order })
    }

    #[inline(always)]
    pub(super) fn plan_receive(&self, tag: u64, options: &RecvOptions<'_>) -> Result<Plan> {
        let RecvOptions { peer, matching } = *options;
        if (peer.is_some() || matching.is_some()) && !self.limits.matching {
            return Err(unsupported("tagged or directed receives"));
        }
        peer.map_or(Ok(()), |peer| self.check_peer(peer))?;
        let verb =
            matching.map_or(Verb::Receive, |(bits, ignore)| Verb::TaggedReceive { bits, ignore });
        let request = Request {
            max_len: self.limits.max_message_len as u32,
            keep: [peer.map(|peer| peer.0.clone() as _), None],
            ..Request::new(Operation::Receive, tag)
        };
        let peer = peer.map_or(FI_ADDR_UNSPEC, Peer::as_raw);
        Ok(Plan { request, order: Order { verb, peer, flags: 0, data: 0 } })
    }

    #[inline(always)]
    pub(super) fn plan_write(
        &self,
        peer: &Peer,
        to: RemoteSlice,
        tag: u64,
        options: &SendOptions,
    ) -> Result<Plan> {
        if options.match_bits.is_some() {
            return Err(Error::invalid("post", "a write cannot carry match bits"));
        }
        let order = self.order(peer, Verb::Write(to.start), options, CompletionLevel::Delivery)?;
        self.plan_rma(peer, Operation::Write, to, tag, order)
    }

    #[inline(always)]
    pub(super) fn plan_read(&self, peer: &Peer, from: RemoteSlice, tag: u64) -> Result<Plan> {
        self.check_peer(peer)?;
        let order = Order { verb: Verb::Read(from.start), peer: peer.0.index, flags: 0, data: 0 };
        self.plan_rma(peer, Operation::Read, from, tag, order)
    }

    #[inline(always)]
    fn plan_rma(
        &self,
        peer: &Peer,
        operation: Operation,
        remote: RemoteSlice,
        tag: u64,
        order: Order,
    ) -> Result<Plan> {
        let (right, cause) = match operation {
            Operation::Write => (Access::REMOTE_WRITE, "the peer does not allow writes there"),
            _ => (Access::REMOTE_READ, "the peer does not allow reads there"),
        };
        if self.limits.max_rma_len == 0 {
            return Err(unsupported("RMA"));
        } else if !remote.access.contains(right) {
            return Err(Error::new(ErrorKind::RemoteAccess, "post", cause));
        }
        let mut request = Self::request_to(peer, operation, tag, self.limits.max_rma_len);
        (request.remote_len, request.max_pieces) = (remote.len, self.limits.max_rma_pieces);
        Ok(Plan { request, order })
    }

    /// Some providers want a registered address even for no bytes.
    #[inline(always)]
    pub(super) fn on_scratch(&self, id: u64, order: Order, len: usize) -> Work {
        let Scratch { address, descriptor, .. } = self.domain().0.scratch;
        let piece = iovec {
            iov_base: with_exposed_provenance_mut(address + Scratch::LANDING),
            iov_len: len,
        };
        Work::single(id, order, piece, with_exposed_provenance_mut(descriptor))
    }

    #[inline(always)]
    pub(super) fn stage<P: AnyOperand>(
        &mut self,
        plan: Result<Plan>,
        operand: P,
    ) -> Result<Work, Refused<P>> {
        let Plan { mut request, order } = match plan {
            Ok(plan) => plan,
            Err(error) => return Err(Refused::new(error, Some(operand))),
        };
        let queue = self.queue_for(order.verb);
        let staged = match queue.stage_plain(operand, &mut request) {
            Ok(staged) => staged,
            Err(operand) => queue.stage(operand, request)?,
        };
        // SAFETY: it was staged just now.
        Ok(unsafe { self.on_scratch(staged.id, order, 0).gather(&staged) })
    }

    pub(super) fn stage_inline(
        &mut self,
        peer: &Peer,
        bytes: &[u8],
        tag: u64,
        options: &SendOptions,
    ) -> Result<Work> {
        let (len, limit) = (bytes.len(), self.limits.max_inline_len);
        if len > limit {
            let cause = format!("{len} bytes exceed the inline limit of {limit}");
            return Err(Error::new(ErrorKind::TooLong, "post", cause));
        }
        let Plan { request, mut order } = self.plan_send(peer, tag, options)?;
        let id = self.queue_for(order.verb).stage((), request)?.id;
        if self.needs_descriptors {
            order.flags |= FI_INJECT;
        }
        // Providers that must wait for the peer keep the pointer, whatever `FI_INJECT` promises.
        // SAFETY: the request was staged just now.
        let iov_base = unsafe { self.contexts.keep_inline(id, bytes) };
        Ok(Work::single(id, order, iovec { iov_base, iov_len: len }, null_mut()))
    }
}
