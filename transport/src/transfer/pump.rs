//! Keeping a path full: splitting requests into chunks, posting them, and reaping them in order.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use super::gate::Pass;
use super::job::Task;
use super::offer::withdrawn;
use super::rail::{Chunk, Post, Setback};
use super::remote::retry;
use super::session::{Binding, Map, Session};
use super::{Blame, Error, ErrorKind, Region, Request, Result};
use crate::{Class, Counter, Fabric, Stage};

/// No more is posted while this many bytes are in flight on a path.
const MAX_BYTES_IN_FLIGHT: usize = 64 << 20;
/// How often a path that has work looks for cancelled requests and for a stall.
const TICK: Duration = Duration::from_millis(50);
/// How long a path that must stop waits for its chunks, which spares a fence and a retry.
const GRACE: Duration = Duration::from_secs(1);

/// Why a path stops.
#[derive(Clone)]
pub(super) enum Stop {
    /// Its connection is ending.
    Unwanted,
    /// One of its endpoints is being replaced, which is nobody's fault.
    Replaced,
    /// Another path has found one of its NICs down.
    Outage(Blame, Error),
    Failed(Error),
}

pub(super) struct Halt {
    pub stop: Stop,
    /// The device has given every chunk back.
    pub is_idle: bool,
}

/// Where requests are handed to a path.
pub(super) struct Intake {
    tasks: mpsc::UnboundedSender<Task>,
    load: Arc<AtomicU64>,
}

impl Intake {
    /// The bytes of its requests that have not ended.
    pub fn load(&self) -> u64 {
        self.load.load(Ordering::Relaxed)
    }

    /// The path outlives its intake, except in a shutdown, which fails the request.
    pub fn give(&self, task: Task) {
        self.load.fetch_add(task.len, Ordering::Relaxed);
        drop(self.tasks.send(task));
    }
}

/// A request that a path has begun.
pub(super) struct Running {
    /// Until it is dropped, the device may have the request's memory.
    claim: Claim,
    pub binding: Arc<Binding>,
    pub map: Arc<Map>,
    /// The region that is next, and the offsets in it and in the segment.
    cursor: (usize, usize, u64),
    is_posting: bool,
    flights: usize,
    /// Its own failure, which trying again would not mend.
    error: Option<Error>,
    /// The first failure of one of its chunks that took the path down.
    pub setback: Option<Error>,
    /// One of its writes ended without an answer from the target, and so may land later.
    pub is_doubtful: bool,
}

/// Dropping it unreleased, as a shutdown may, withholds the memory from the caller.
struct Claim {
    request: Option<(Request, Pass)>,
    task: Option<Task>,
}

impl Claim {
    fn release(&mut self, withheld: Option<Error>) -> Option<Task> {
        self.request = None;
        self.task.take().inspect(|task| task.job.settle(withheld))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.task.is_some() {
            self.release(Some(super::shut_down()));
        }
    }
}

impl Running {
    /// Says that the device is done with it, or never can be.
    pub fn release(mut self, withheld: Option<Error>) -> Option<Task> {
        self.claim.release(withheld)
    }

    fn is_put(&self) -> bool {
        self.claim.request.as_ref().is_some_and(|(request, _)| request.is_put)
    }

    fn fail(&mut self, error: Error) {
        self.is_posting = false;
        self.error.get_or_insert(error);
    }

    /// Stops posting if its batch is over or its segment recalled.
    fn check(&mut self) {
        let is_over = self.claim.task.as_ref().is_none_or(|task| task.job.is_over());
        if self.is_posting && (is_over || self.binding.loan.is_recalled()) {
            self.fail(withdrawn());
        }
    }

    /// The next chunk, which moving the cursor by its length consumes.
    fn peek(&mut self, fabric: Fabric, nic: usize, limit: usize) -> Result<Chunk> {
        let (request, _) = self.claim.request.as_ref().ok_or_else(withdrawn)?;
        let (index, within, position) = &mut self.cursor;
        while *within == request.regions()[*index].len {
            (*index, *within) = (*index + 1, 0);
        }
        let Region { store, offset, len } = &request.regions()[*index];
        let offset = offset + *within;
        let (key, remote, room) = self.map.locate(fabric, nic, *position)?;
        let len = (len - *within).min(limit).min(store.contiguous(fabric, offset));
        let local = Region { store: store.clone(), offset, len: room.min(len as u64) as usize };
        Ok(Chunk { is_put: request.is_put, local, grant: self.binding.grant, offset: remote, key })
    }

    fn advance(&mut self, len: usize) {
        let (_, within, position) = &mut self.cursor;
        (*within, *position) = (*within + len, *position + len as u64);
        let Claim { request: Some((request, _)), task: Some(task) } = &self.claim else { return };
        self.is_posting &= *position < request.offset + task.len;
        self.flights += 1;
    }
}

/// A path's requests.
pub(super) struct Work {
    session: Arc<Session>,
    /// The target NIC's place among those of its fabric.
    nic: usize,
    tasks: mpsc::UnboundedReceiver<Task>,
    load: Arc<AtomicU64>,
    /// In the order of their chunks. Only the last may still be posting.
    running: VecDeque<Running>,
    /// Those that the path's failure has cut short.
    pub interrupted: Vec<Running>,
}

struct InFlight<F> {
    future: F,
    len: usize,
    started: Option<Instant>,
}

impl Work {
    pub fn new(session: &Arc<Session>, nic: usize) -> (Self, Intake) {
        let ((sender, tasks), load) = (mpsc::unbounded_channel(), Arc::<AtomicU64>::default());
        let intake = Intake { tasks: sender, load: load.clone() };
        let (running, interrupted) = Default::default();
        (Self { session: session.clone(), nic, tasks, load, running, interrupted }, intake)
    }

    /// The requests that it has not begun. Its intake must have been dropped.
    pub fn take_queued(&mut self) -> Vec<Task> {
        std::iter::from_fn(|| self.tasks.try_recv().ok()).collect()
    }

    fn begin(&mut self, task: Task) {
        let binding =
            task.job.handle.binding().filter(|it| Arc::ptr_eq(&it.session, &self.session));
        let entered = binding.and_then(|binding| Some((binding.loan.gate.enter()?, binding)));
        let Some((request, (pass, binding))) = entered.and_then(|it| Some((task.begin()?, it)))
        else {
            self.load.fetch_sub(task.len, Ordering::Relaxed);
            return retry([task], &withdrawn());
        };
        self.running.push_back(Running {
            cursor: (0, 0, request.offset),
            claim: Claim { request: Some((request, pass)), task: Some(task) },
            map: binding.map(),
            binding,
            is_posting: true,
            flights: 0,
            error: None,
            setback: None,
            is_doubtful: false,
        });
    }

    /// The request that is being posted, unless it has just been stopped.
    fn current(&mut self) -> Option<&mut Running> {
        let last = self.running.back_mut()?;
        last.check();
        last.is_posting.then_some(last)
    }

    fn next_chunk(&mut self, cx: &mut Context<'_>, fabric: Fabric, limit: usize) -> Option<Chunk> {
        let nic = self.nic;
        loop {
            if let Some(current) = self.current() {
                match current.peek(fabric, nic, limit) {
                    Ok(chunk) => return Some(chunk),
                    Err(error) => current.fail(error),
                }
            }
            self.retire();
            let Poll::Ready(Some(task)) = self.tasks.poll_recv(cx) else { return None };
            self.begin(task);
        }
    }

    /// Ends the oldest requests, as far as they have nothing left to post or to wait for.
    fn retire(&mut self) {
        while self.running.front().is_some_and(|first| !first.is_posting && first.flights == 0) {
            let Some(mut first) = self.running.pop_front() else { return };
            if first.setback.is_some() {
                self.interrupted.push(first);
                continue;
            }
            let outcome = first.error.take().map_or(Ok(()), Err);
            if let Some(task) = first.release(None) {
                self.load.fetch_sub(task.len, Ordering::Relaxed);
                task.end(outcome);
            }
        }
    }

    /// Notes the end of the oldest chunk.
    fn land<F>(
        &mut self,
        fabric: Fabric,
        chunk: InFlight<F>,
        outcome: Result<(), Setback>,
        halt: &mut Halting,
    ) {
        let Some(owner) = self.running.iter_mut().find(|running| running.flights > 0) else {
            return;
        };
        owner.flights -= 1;
        match outcome {
            Ok(()) => {
                let counter = match (fabric, owner.is_put()) {
                    (Fabric::Tcp, true) => Counter::TcpBytesSent,
                    (Fabric::Tcp, false) => Counter::TcpBytesReceived,
                    (_, true) => Counter::RdmaBytesSent,
                    (_, false) => Counter::RdmaBytesReceived,
                };
                let stats = self.session.core.stats();
                stats.add(counter, chunk.len as u64);
                if chunk.started.is_some() {
                    let label = owner.claim.task.as_ref().and_then(|task| task.job.label);
                    stats.finish(
                        Stage::PostToCompletion,
                        Class::of(label, chunk.len),
                        chunk.started,
                    );
                }
            }
            Err(setback) => halt.note(owner, setback),
        }
        self.retire();
    }
}

/// Whether a path is stopping, and since when.
#[derive(Default)]
struct Halting {
    stop: Option<(Stop, Instant)>,
    has_lost_memory: bool,
}

impl Halting {
    fn begin(&mut self, stop: Stop) {
        self.stop.get_or_insert_with(|| (stop, Instant::now()));
    }

    fn note(&mut self, owner: &mut Running, setback: Setback) {
        self.has_lost_memory |= matches!(setback, Setback::Lost(_));
        match setback {
            Setback::Request(error) => owner.fail(error),
            Setback::Path(error) | Setback::Lost(error) => {
                owner.is_doubtful |= owner.is_put() && error.kind() != ErrorKind::RemoteAccess;
                owner.is_posting = false;
                owner.setback.get_or_insert_with(|| error.clone());
                self.begin(Stop::Failed(error));
            }
        }
    }
}

/// Runs `work` on `link` until it fails or `stop` ends. What has not succeeded or failed for good by
/// then is in `work.interrupted`.
pub(super) async fn pump<P: Post>(
    link: &P,
    work: &mut Work,
    stop: impl Future<Output = Stop>,
) -> Halt {
    let core = work.session.core.clone();
    let limit = link.max_len().clamp(1, core.settings.max_chunk_size);
    let (mut flights, mut bytes) = (VecDeque::<InFlight<_>>::new(), 0);
    let (mut posting, mut posting_len) = (pin!(None), 0);
    let (mut stop, mut tick) = (pin!(stop), pin!(tokio::time::sleep(TICK)));
    let (mut halt, mut has_moved, mut moved_at) = (Halting::default(), true, Instant::now());

    let stop = poll_fn(|cx| {
        if halt.stop.is_none()
            && let Poll::Ready(stop) = stop.as_mut().poll(cx)
        {
            halt.begin(stop);
        }
        loop {
            while let Some(oldest) = flights.front_mut()
                && let Poll::Ready(outcome) = Future::poll(Pin::new(&mut oldest.future), cx)
                && let Some(oldest) = flights.pop_front()
            {
                (bytes, has_moved) = (bytes - oldest.len, true);
                work.land(P::FABRIC, oldest, outcome, &mut halt);
            }
            let before = flights.len();
            while halt.stop.is_none() && flights.len() < P::DEPTH && bytes < MAX_BYTES_IN_FLIGHT {
                if posting.is_none() || work.current().is_none() {
                    // An abandoned posting holds memory, so it goes before its request can end.
                    posting.set(None);
                    has_moved |= flights.is_empty();
                    let Some(chunk) = work.next_chunk(cx, P::FABRIC, limit) else { break };
                    posting_len = chunk.local.len;
                    posting.set(Some(link.post(chunk)));
                }
                let Some(Poll::Ready(posted)) = posting.as_mut().as_pin_mut().map(|it| it.poll(cx))
                else {
                    break;
                };
                posting.set(None);
                let Some(owner) = work.running.back_mut() else { break };
                match posted {
                    Ok(future) => {
                        owner.advance(posting_len);
                        bytes += posting_len;
                        flights.push_back(InFlight {
                            future,
                            len: posting_len,
                            started: core.stats().start(),
                        });
                    }
                    Err(setback) => halt.note(owner, setback),
                }
            }
            // A first chunk has yet to be given this task's waker.
            if before > 0 || flights.is_empty() {
                break;
            }
        }
        if !flights.is_empty() || posting.is_some() {
            while tick.as_mut().poll(cx).is_ready() {
                let now = Instant::now();
                moved_at = if std::mem::take(&mut has_moved) { now } else { moved_at };
                if now - moved_at > core.config().keepalive_timeout {
                    let error = Error::new(ErrorKind::TimedOut, "transfer", "the path has stalled");
                    halt.begin(Stop::Failed(error));
                }
                tick.as_mut().reset((now + TICK).into());
            }
        }
        match &halt.stop {
            Some((stop, since)) if flights.is_empty() || since.elapsed() > GRACE => {
                Poll::Ready(stop.clone())
            }
            _ => Poll::Pending,
        }
    })
    .await;

    for mut running in work.running.drain(..) {
        running.is_doubtful |= running.is_put() && running.flights > 0;
        work.interrupted.push(running);
    }
    Halt { stop, is_idle: flights.is_empty() && !halt.has_lost_memory }
}
