//! A JFR: a jetty's own, or the one behind a [`SharedReceiveQueue`](crate::SharedReceiveQueue).
//!
//! Unused receives yield no flush records. They belong to the JFR, outlive its jetties, and are free
//! only once it is deleted.

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::OnceLock;

use verbs_core::provider::{
    AnyOperand, AnyOrder, QueueConfig, Request, Route, WorkQueue, leak, off_runtime,
};

use crate::call::{Raw, pointer};
use crate::completion::{Desk, Doomed, delete_when_harmless, is_claimed};
use crate::event::{Role, Subject};
use crate::send::{is_not_queued, post_error, update_piece, write_pieces};
use crate::{
    CompletionQueueHandle, ConnectionId, Error, ErrorKind, Operation, Pool, Refused, Result,
    TransportMode, sys,
};

pub(crate) struct Jfr {
    pub raw: Raw<sys::urma_jfr_t>,
    pub queue: CompletionQueueHandle,
    pub mode: TransportMode,
    pub token: u32,
    /// For messages that are addressed to the JFR itself.
    pub route: OnceLock<Route>,
    /// What polling refills it from.
    pub pool: Option<Pool>,
    /// It is open, and one jetty's alone.
    takes_lists: bool,
    /// Reached only under the gate, or through `own_ledger`. `None` only before `open` and while it is dropped.
    posting: UnsafeCell<Option<Posting>>,
    subject: Option<Subject>,
}

type Wr = sys::urma_jfr_wr_t;
type PostFn = unsafe extern "C" fn(*mut sys::urma_jfr_t, *mut Wr, *mut *mut Wr) -> i32;

struct Posting {
    receives: WorkQueue<AnyOrder>,
    /// Points at `pieces`. Only the id and the pieces change.
    request: sys::urma_jfr_wr_t,
    _pieces: Vec<sys::urma_sge_t>,
    raw: Raw<sys::urma_jfr_t>,
    post: Option<PostFn>,
}

/// Each method needs the JFR to be live and its gate to be held.
impl Posting {
    #[cold]
    #[inline(never)]
    unsafe fn post_slowly<P: AnyOperand>(&mut self, sink: P, tag: u64) -> Result<(), Refused<P>> {
        let staged = self.receives.stage(sink, Request::new(Operation::Receive, tag))?;
        self.request.src.num_sge = staged.count as u32;
        // SAFETY: the request was just staged, and there is room for the queue's limit on pieces.
        let posted = unsafe {
            write_pieces(&staged, self.request.src.sge);
            self.ring(staged.id)
        };
        self.request.src.num_sge = 1;
        posted
    }

    /// `id` must have been staged last, with the pieces that the request has.
    #[inline(always)]
    unsafe fn ring<P: AnyOperand>(&mut self, id: u64) -> Result<(), Refused<P>> {
        self.request.user_ctx = id;
        let (list, mut bad) = (&raw mut self.request, ptr::null_mut());
        // SAFETY: every library has the function, and the ledger keeps the request's memory.
        unsafe {
            match self.post.unwrap_unchecked()(self.raw.get(), list, &mut bad) {
                sys::URMA_SUCCESS => Ok(()),
                code => Err(self.refusal(code, bad == list)),
            }
        }
    }

    #[cold]
    #[inline(never)]
    unsafe fn refusal<P: AnyOperand>(&mut self, code: i32, is_bad_wr: bool) -> Refused<P> {
        let (id, error) = (self.request.user_ctx, post_error("urma_post_jfr_wr", code));
        // SAFETY: it was staged last, and is withdrawn only if the device does not have it.
        unsafe { self.receives.refused(id, error, is_not_queued(code, is_bad_wr)) }
    }
}

// SAFETY: the pointers lead to what the JFR owns, and no liburma handle is tied to a thread.
unsafe impl Send for Jfr {}
// SAFETY: the gate guards `posting`.
unsafe impl Sync for Jfr {}

impl Jfr {
    /// Creates it. It takes no receives until it is [opened](Self::open).
    pub fn new(
        queue: &CompletionQueueHandle,
        mode: TransportMode,
        config: sys::urma_jfr_cfg_t,
        role: Role,
        owner: ConnectionId,
    ) -> Result<Self> {
        const ATTEMPTS: usize = 8;
        let mut jfr = Self::create(queue, mode, config)?;
        // One that is passed over keeps its number out of use until the claim ends.
        for _ in 1..ATTEMPTS {
            if !is_claimed(queue, jfr.id().id) {
                break;
            }
            let Ok(other) = Self::create(queue, mode, config) else { break };
            jfr = other;
        }
        jfr.subject = Some(Subject::new(queue.context(), jfr.raw.get(), role, owner));
        Ok(jfr)
    }

    fn create(
        queue: &CompletionQueueHandle,
        mode: TransportMode,
        mut config: sys::urma_jfr_cfg_t,
    ) -> Result<Self> {
        let context = queue.context();
        // SAFETY: the context and the JFC are live, and are kept as long as the JFR.
        let raw = pointer("urma_create_jfr", || unsafe {
            context.library().urma_create_jfr(context.as_raw(), &mut config)
        })?;
        Ok(Self {
            raw,
            queue: queue.clone(),
            mode,
            token: config.token_value.token,
            route: OnceLock::new(),
            pool: None,
            takes_lists: false,
            posting: UnsafeCell::new(None),
            subject: None,
        })
    }

    /// Reserves its room. A shared one's completions find their connection by `local_id`.
    pub fn open(
        mut self,
        config: &sys::urma_jfr_cfg_t,
        owner: ConnectionId,
        is_shared: bool,
    ) -> Result<Self> {
        let (depth, max_pieces) = (config.depth as usize, config.max_sge.into());
        let domain = self.queue.context().0.domain;
        let shape =
            QueueConfig { depth, max_pieces, domain, owner, ordered: false, routed: is_shared };
        let receives = self.queue.0.ledger.open_queue(shape)?;
        receives.set_number(self.id().id);
        self.takes_lists = !is_shared && !self.queue.context().is_bonding();
        let mut pieces = vec![sys::urma_sge_t::default(); max_pieces];
        let src = sys::urma_sg_t { sge: pieces.as_mut_ptr(), num_sge: 1 };
        let request = sys::urma_jfr_wr_t { src, ..Default::default() };
        let (raw, post) = (self.raw, self.queue.context().library().functions().urma_post_jfr_wr);
        *self.posting.get_mut() = Some(Posting { receives, request, _pieces: pieces, raw, post });
        Ok(self)
    }

    pub fn id(&self) -> sys::urma_jfr_id_t {
        // SAFETY: the JFR is live, and its id never changes.
        unsafe { (*self.raw.get()).jfr_id }
    }

    /// How many receives can be posted, and how many are.
    pub fn depth_and_posted(&self) -> (usize, usize) {
        let _pass = self.queue.0.gate.enter();
        // SAFETY: the gate is held.
        let receives = unsafe { &*self.posting.get() }.as_ref().map(|posting| &posting.receives);
        receives.map_or((0, 0), |receives| (receives.config().depth, receives.in_flight()))
    }

    /// # Safety
    ///
    /// The JFR must have been opened.
    #[inline(always)]
    pub unsafe fn post<P: AnyOperand>(&self, sink: P, tag: u64) -> Result<(), Refused<P>> {
        let Some(_pass) = self.queue.0.gate.enter_promptly() else {
            return Err(Refused::new(Error::queue_full(), Some(sink)));
        };
        // SAFETY: the gate is held, and the caller says that there is a `Posting`.
        let posting = unsafe { (*self.posting.get()).as_mut().unwrap_unchecked() };
        // It holds no anchor, and drop glue would keep it out of registers.
        let mut request = ManuallyDrop::new(Request::new(Operation::Receive, tag));
        // SAFETY: the gate is held, and the request was just staged, with one piece.
        unsafe {
            match posting.receives.stage_plain(sink, &mut request) {
                Ok(staged) => {
                    update_piece(&staged, posting.request.src.sge);
                    posting.ring(staged.id)
                }
                Err(sink) => {
                    posting.post_slowly(sink, tag)?;
                    Ok(())
                }
            }
        }
    }

    /// The ledger of a jetty's own JFR, if it takes lists of receives. Bonding does not say how much
    /// of a list it took.
    ///
    /// # Safety
    ///
    /// The jetty must be borrowed uniquely for as long, and there may be one such reference at a time.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn own_ledger(&self) -> Option<&mut WorkQueue<AnyOrder>> {
        // SAFETY: only its jetty reaches a JFR that is not shared.
        self.takes_lists
            .then(|| unsafe { &mut (*self.posting.get()).as_mut().unwrap_unchecked().receives })
    }

    /// Makes the C call for a list, and on failure gives the status and `bad_wr`.
    ///
    /// # Safety
    ///
    /// The list must be well formed, and staged.
    #[inline]
    pub unsafe fn ring(&self, list: *mut Wr) -> Result<(), (sys::urma_status_t, *mut Wr)> {
        let _pass = self.queue.0.gate.enter_promptly().ok_or((sys::URMA_EAGAIN, list))?;
        let mut bad = ptr::null_mut();
        // SAFETY: the JFR is live, its gate is held, and the ledger keeps the memory.
        match unsafe {
            self.queue.context().library().urma_post_jfr_wr(self.raw.get(), list, &mut bad)
        } {
            sys::URMA_SUCCESS => Ok(()),
            code => Err((code, bad)),
        }
    }

    /// Posts buffers until it is full or the pool is empty, and says how many.
    pub fn refill(&self, pool: &Pool) -> Result<usize> {
        let (depth, posted) = self.depth_and_posted();
        let mut count = 0;
        for buffer in (posted..depth).map_while(|_| pool.try_take()) {
            // SAFETY: only an open JFR has a depth.
            match unsafe { self.post(buffer, 0) } {
                Ok(()) => count += 1,
                Err(refused) if refused.kind() == ErrorKind::QueueFull => break,
                Err(refused) => return Err(refused.into()),
            }
        }
        Ok(count)
    }

    /// Refills it from its own pool, and says whether it is full now.
    pub fn top_up(&self) -> bool {
        let (depth, posted) = self.depth_and_posted();
        let Some(pool) = self.pool.as_ref().filter(|_| posted < depth) else { return true };
        self.refill(pool).is_ok_and(|count| posted + count >= depth)
    }

    /// Like dropping it, but gives the error.
    pub fn delete(self) -> Result<()> {
        let mut jfr = ManuallyDrop::new(self);
        let remains = jfr.take_remains();
        // SAFETY: the handle is the only field left that owns anything, and is not used again.
        unsafe { ptr::drop_in_place(&mut jfr.queue) };
        delete_when_harmless(remains)
    }

    fn take_remains(&mut self) -> Remains {
        (self.subject, self.pool) = (None, None);
        Remains {
            raw: self.raw,
            number: self.id().id,
            receives: self.posting.get_mut().take().map(|posting| posting.receives),
            _route: self.route.take(),
            queue: self.queue.clone(),
        }
    }
}

impl Drop for Jfr {
    fn drop(&mut self) {
        let remains = self.take_remains();
        // A failure has been logged with the leak.
        off_runtime(move || drop(delete_when_harmless(remains)));
    }
}

struct Remains {
    raw: Raw<sys::urma_jfr_t>,
    number: u32,
    receives: Option<WorkQueue<AnyOrder>>,
    _route: Option<Route>,
    queue: CompletionQueueHandle,
}

impl Doomed for Remains {
    fn number(&self) -> u32 {
        self.number
    }

    fn completion_queues(&self) -> [&CompletionQueueHandle; 2] {
        [&self.queue; 2]
    }

    unsafe fn delete(&self, _: &mut Desk) -> (&'static str, sys::urma_status_t) {
        // SAFETY: every jetty holds its JFR, so none is left, and the caller holds the gate.
        ("urma_delete_jfr", unsafe {
            self.queue.context().library().urma_delete_jfr(self.raw.get())
        })
    }

    unsafe fn release(mut self, deleted: Result<()>) -> Result<()> {
        match &deleted {
            // SAFETY: the JFR is deleted.
            Ok(()) => drop(self.receives.take().map(|receives| unsafe { receives.retire() })),
            Err(error) => leak(self, "a receive queue and its buffers", error),
        }
        deleted
    }
}
