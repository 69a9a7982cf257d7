//! Posting to the send side of a jetty or a send queue.

mod batch;
mod chain;
mod methods;
mod options;
mod work;

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;

use verbs_core::provider::{
    Anchor, AnyOperand, AnyOrder, Request, Span, Staged, WorkQueue, off_runtime, raw_id,
};

pub use batch::Batch;
pub(crate) use chain::write_pieces;
pub use options::{AtomicValue, Notify, Placement, SendOptions};
pub(crate) use work::{Limits, To, Work};

use crate::doorbell::{Doorbell, Rejection};
use crate::queue::Endpoint;
use crate::target::{Destination, ImportedJetty};
use crate::{ConnectionId, Error, ErrorKind, Refused, Result, sys};
use chain::{Chain, update_piece};

type Wr = sys::urma_jfs_wr_t;

/// The send side of a queue. Dropping it starts the queue's teardown.
pub(crate) struct Sender {
    requests: ManuallyDrop<WorkQueue<AnyOrder>>,
    endpoint: ManuallyDrop<Box<Endpoint>>,
    pub limits: Limits,
    doorbell: Doorbell<Wr>,
    /// The first is for the usual target, and the second for any other.
    plain: *mut [PlainSend; 2],
    /// The names of the usual target, and of the last other one that was sent to.
    usual: usize,
    other: usize,
    chain: Chain,
    /// A batch was begun, and neither submitted nor dropped.
    has_batch: bool,
}

/// A signalled send of one piece. Only the target, the id and the piece change.
#[derive(Default)]
#[repr(C)]
struct PlainSend {
    request: Wr,
    piece: sys::urma_sge_t,
}

// SAFETY: the pointers lead to what the sender owns, and no liburma handle is tied to a thread.
unsafe impl Send for Sender {}
// SAFETY: a shared reference follows none of the pointers.
unsafe impl Sync for Sender {}

impl Sender {
    pub fn new(requests: WorkQueue<AnyOrder>, endpoint: Endpoint, limits: Limits) -> Self {
        // SAFETY: that is the endpoint's own completion queue.
        let doorbell = unsafe { endpoint.handle.doorbell(&endpoint.queue) };
        let plain = Box::into_raw(Box::<[PlainSend; 2]>::default());
        // SAFETY: they were just allocated.
        (0..2).for_each(|index| unsafe {
            let request = &mut (*plain)[index].request;
            (request.opcode, request.flag) = (sys::URMA_OPC_SEND, SendOptions::new().flag);
            request.op.send.src.num_sge = 1;
            (*plain)[index].request.op.send.src.sge = &raw mut (*plain)[index].piece;
        });
        Self {
            chain: Chain::new(requests.config().max_pieces),
            requests: ManuallyDrop::new(requests),
            endpoint: ManuallyDrop::new(Box::new(endpoint)),
            limits,
            doorbell,
            plain,
            usual: 0,
            other: 0,
            has_batch: false,
        }
    }

    pub fn bind(&mut self, peer: Arc<ImportedJetty>) {
        self.make_usual(&peer);
        self.endpoint.bound = Some(peer);
    }

    /// No request may depend on the queue keeping its present usual target.
    fn make_usual(&mut self, import: &Arc<ImportedJetty>) {
        // SAFETY: the sender owns the plain sends.
        unsafe { (*self.plain)[0].request.tjetty = import.raw.get() };
        self.usual = Arc::as_ptr(import).addr();
        self.chain.forget_plain_sends();
        self.endpoint.usual = Some(import.clone());
    }

    #[inline(always)]
    fn is_usual(&self, to: To) -> bool {
        match to {
            To::Target(destination) => destination.name == self.usual,
            To::Usual => true,
        }
    }

    /// Makes a target the usual one if it comes twice in a row, and the last is free to go.
    #[inline(always)]
    fn note_other(&mut self, to: To) {
        if let To::Target(Destination { import, connection: ConnectionId::NONE, name }) = to
            && std::mem::replace(&mut self.other, *name) == *name
            && import.domain == self.limits.domain
            && (self.usual == 0 || self.in_flight() == 0)
        {
            self.make_usual(import);
        }
    }

    /// Spares a request for the usual target a reference of its own.
    #[inline(always)]
    fn resolve<'a>(&mut self, to: To<'a>) -> To<'a> {
        if self.is_usual(to) {
            return To::Usual;
        }
        self.note_other(to);
        to
    }

    /// Empties the chain for new requests.
    #[inline(always)]
    fn begin(&mut self) {
        // A forgotten batch's requests were never posted, so no later record may vouch for them.
        if std::mem::take(&mut self.has_batch) {
            self.requests.hold();
        }
        self.chain.clear();
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub fn endpoint_mut(&mut self) -> &mut Endpoint {
        &mut self.endpoint
    }

    pub fn in_flight(&self) -> usize {
        self.requests.in_flight()
    }

    pub fn depth(&self) -> usize {
        self.requests.config().depth
    }

    /// udma ignores an RC request's target, but bonding needs it.
    #[inline(always)]
    fn target(&self, to: To) -> *mut sys::urma_target_jetty_t {
        match to {
            To::Target(destination) => destination.import.raw.get(),
            // SAFETY: the sender owns the plain sends.
            To::Usual => unsafe { (*self.plain)[0].request.tjetty },
        }
    }

    /// # Safety
    ///
    /// `request` must have been staged last, and posted alone with this result.
    #[cold]
    #[inline(never)]
    unsafe fn refusal<P: AnyOperand>(
        &mut self,
        request: *mut Wr,
        rejection: Rejection<Wr>,
    ) -> Refused<P> {
        let error = self.doorbell.error(&rejection);
        // SAFETY: it is withdrawn only if the device does not have it.
        unsafe { self.requests.refused((*request).user_ctx, error, rejection.excludes(request)) }
    }

    /// A signalled send, which is fastest for one buffer.
    #[inline(always)]
    pub fn send<P: AnyOperand>(&mut self, to: To, source: P, tag: u64) -> Result<(), Refused<P>> {
        if !self.is_usual(to) {
            return self.send_to_other(to, source, tag);
        }
        match self.requests.stage_plain(source, &mut self.limits.plain_send(tag)) {
            // SAFETY: it was just staged.
            Ok(staged) => unsafe { self.ring_plain(0, &staged) },
            Err(source) => self.send_slowly(to, source, tag),
        }
    }

    #[inline(never)]
    fn send_to_other<P: AnyOperand>(
        &mut self,
        to: To,
        source: P,
        tag: u64,
    ) -> Result<(), Refused<P>> {
        self.note_other(to);
        match self.stage_send(to, source, tag) {
            // SAFETY: the sender owns the plain sends, and it was just staged.
            Ok(staged) => unsafe {
                (*self.plain)[1].request.tjetty = self.target(to);
                self.ring_plain(1, &staged)
            },
            Err(source) => self.send_slowly(to, source, tag),
        }
    }

    /// # Safety
    ///
    /// `staged` must be a plain send, staged last, to the target that this plain send has.
    #[inline(always)]
    unsafe fn ring_plain<P: AnyOperand>(
        &mut self,
        which: usize,
        staged: &Staged,
    ) -> Result<(), Refused<P>> {
        // SAFETY: the sender owns the plain sends, and the rest is passed on from the caller.
        unsafe {
            let plain = &raw mut (*self.plain)[which];
            (*plain).request.user_ctx = staged.id;
            update_piece(staged, &raw mut (*plain).piece);
            match self.doorbell.ring(plain.cast()) {
                Ok(()) => Ok(()),
                // Finding the request again spares a register across the call.
                Err(rejection) => {
                    Err(self.refusal(self.plain.cast::<PlainSend>().add(which).cast(), rejection))
                }
            }
        }
    }

    /// Stages a plain send that keeps its own target.
    #[inline(always)]
    fn stage_send<P: AnyOperand>(&mut self, to: To, source: P, tag: u64) -> Result<Staged, P> {
        let (anchor, connection) = match to {
            To::Target(to) if to.import.domain != self.limits.domain => return Err(source),
            To::Target(to) => (Some(to.import.clone() as Anchor), to.connection),
            To::Usual => (None, ConnectionId::NONE),
        };
        let mut request = self.limits.plain_send(tag);
        request.connection = connection;
        std::mem::forget(std::mem::replace(&mut request.keep[0], anchor));
        let staged = self.requests.stage_plain(source, &mut request);
        if staged.is_err() {
            drop(request.keep[0].take());
        }
        staged
    }

    #[cold]
    #[inline(never)]
    fn send_slowly<P: AnyOperand>(
        &mut self,
        to: To,
        source: P,
        tag: u64,
    ) -> Result<(), Refused<P>> {
        self.post(to, source, Work::Send, tag, &SendOptions::new())
    }

    /// Checks and stages a request, and adds it to the chain.
    ///
    /// # Safety
    ///
    /// The chain must have room for every request that the queue can still take, or for this one.
    #[inline(always)]
    unsafe fn enlist<P: AnyOperand>(
        &mut self,
        to: To,
        operand: P,
        work: Work,
        tag: u64,
        options: &SendOptions,
    ) -> Result<(), Refused<P>> {
        let to = self.resolve(to);
        let mut request = match self.limits.request(to, work, tag, options) {
            Ok(request) => request,
            Err(error) => return Err(Refused::new(error, Some(operand))),
        };
        let target = self.target(to);
        // SAFETY: each request was just staged, within the queue's limit on pieces.
        unsafe {
            let operand = match self.requests.stage_plain(operand, &mut request) {
                Ok(staged) => {
                    self.chain.push(&staged, target, work, options);
                    return Ok(());
                }
                Err(operand) => operand,
            };
            if options.flag.inline_flag() == 1 {
                return self.enlist_inline(target, operand, work, request, options);
            }
            let staged = self.requests.stage(operand, request)?;
            self.chain.push(&staged, target, work, options);
            Ok(())
        }
    }

    /// The driver copies inline bytes with the CPU, which must not touch a GPU's memory.
    ///
    /// # Safety
    ///
    /// As for `enlist`.
    #[inline(never)]
    unsafe fn enlist_inline<P: AnyOperand>(
        &mut self,
        target: *mut sys::urma_target_jetty_t,
        operand: P,
        work: Work,
        request: Request,
        options: &SendOptions,
    ) -> Result<(), Refused<P>> {
        let payload = operand.into();
        let staged = if payload.is_cpu_accessible() {
            self.requests.stage(payload, request).map_err(Refused::into_parts)
        } else {
            let cause = "inline bytes are copied by the CPU, which may not touch this memory";
            Err((Error::new(ErrorKind::LocalAccess, "post", cause), Some(payload)))
        };
        let staged = staged
            .map_err(|(error, payload)| Refused::new(error, payload.and_then(P::from_payload)))?;
        // SAFETY: the request was just staged, within the queue's limit on pieces.
        unsafe { self.chain.push(&staged, target, work, options) };
        Ok(())
    }

    /// Posts any request.
    #[inline(always)]
    pub fn post<P: AnyOperand>(
        &mut self,
        to: To,
        operand: P,
        work: Work,
        tag: u64,
        options: &SendOptions,
    ) -> Result<(), Refused<P>> {
        self.begin();
        // SAFETY: an empty chain has room for one request, which is then the one staged last.
        unsafe {
            self.enlist(to, operand, work, tag, options)?;
            self.ring_only()
        }
    }

    /// # Safety
    ///
    /// The chain must hold only the request that was staged last.
    #[inline(always)]
    unsafe fn ring_only<P: AnyOperand>(&mut self) -> Result<(), Refused<P>> {
        let request = self.chain.request(0);
        // SAFETY: passed on from the caller.
        unsafe {
            (*request).next = ptr::null_mut();
            self.doorbell.ring(request).map_err(|rejection| self.refusal(request, rejection))
        }
    }

    /// Posts a send or write of bytes that the driver copies during the call.
    pub fn post_inline(
        &mut self,
        to: To,
        bytes: &[u8],
        work: Work,
        tag: u64,
        options: &SendOptions,
    ) -> Result<()> {
        self.limits.check_lent("inline bytes")?;
        self.begin();
        let (to, options) = (self.resolve(to), options.inline(true));
        let request = self.limits.request(to, work, tag, &options)?;
        let (len, room, limit) = (bytes.len(), request.remote_len, request.max_len);
        if len > limit as usize {
            let cause = format!("{len} bytes exceed this operation's inline limit of {limit}");
            return Err(Error::new(ErrorKind::TooLong, "post", cause)
                .with_cure("raise the queue's max_inline_data, or post a buffer"));
        } else if len > room {
            let cause = format!("{len} bytes do not fit in a remote range of {room}");
            return Err(Error::new(ErrorKind::OutOfRange, "post", cause));
        }
        let span =
            Span { address: bytes.as_ptr().expose_provenance() as u64, len: len as u32, key: 0 };
        let staged = self.requests.stage((), request)?;
        let staged = Staged { spans: &span, keys: &0, count: 1, len: span.len, ..staged };
        // SAFETY: an empty chain has room for one request of one piece, whose bytes outlast the call.
        unsafe {
            self.chain.push(&staged, self.target(to), work, &options);
            Ok(self.ring_only::<()>()?)
        }
    }

    /// # Safety
    ///
    /// See `post_raw` on the public types.
    pub unsafe fn post_raw(&mut self, request: &mut Wr, tag: u64) -> Result<()> {
        (request.user_ctx, request.next) = (raw_id(tag), ptr::null_mut());
        // SAFETY: passed on from the caller.
        unsafe { self.doorbell.ring(request) }.map_err(|rejection| self.doorbell.error(&rejection))
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        // SAFETY: none of them is used again, and the plain send came from a box.
        let (endpoint, requests) = unsafe {
            drop(Box::from_raw(self.plain));
            (ManuallyDrop::take(&mut self.endpoint), ManuallyDrop::take(&mut self.requests))
        };
        off_runtime(move || endpoint.tear_down(requests));
    }
}
