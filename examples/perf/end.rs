//! What the tests need of a fabric.

use rdma_examples::{Channel, Chosen, Devices, Result};
use verbs_core::{Access, Domain, ErrorKind, ExposedMemory, Operation, Payload, Pool, Refused};

use crate::plan::Case;

/// One end of a connection, with memory that the other end may read and write.
pub trait End: Sized {
    type Device;
    /// Whether the other end's reads and writes wait for this end to poll.
    const MUST_POLL: bool = false;

    fn choose(devices: &Devices, end: usize) -> Result<Chosen<Self::Device>>;

    fn connect(device: &Self::Device, case: &Case, channel: &mut Channel)
    -> Result<(Self, Memory)>;

    fn max_send_size(&self) -> usize;

    /// Posts a receive, a send, or a write to or read of the other end's memory. Gives the payload back
    /// if there is no room yet.
    fn post(&mut self, request: Request, payload: Payload) -> Result<Option<Payload>>;

    /// Polls once, and gives the operation and payload of each completion, which must be a success.
    fn poll(&mut self, each: impl FnMut(Operation, Payload)) -> Result<usize>;
}

#[derive(Clone, Copy)]
pub struct Request {
    pub operation: Operation,
    pub signalled: bool,
}

/// An end's registered memory.
pub struct Memory {
    /// A buffer for each request, up to a page each.
    pub pool: Option<Pool>,
    /// Larger requests all use these bytes, as perftest's do, so that they meet the same caches.
    pub local: ExposedMemory,
    /// What the other end reads and writes.
    pub exposed: ExposedMemory,
}

impl Memory {
    pub fn new(domain: &impl Domain, case: &Case) -> Result<Self> {
        // On iWARP, a read's sink cannot be a pool's.
        let has_pool = case.size <= 4096 && case.test.operation != Operation::Read;
        let count = (case.depth + case.recv_depth()) as usize;
        let expose = || ExposedMemory::new(domain, case.size, Access::REMOTE_READ_WRITE);
        let pool = has_pool.then(|| Pool::new(domain, count, case.size)).transpose()?;
        Ok(Self { pool, local: expose()?, exposed: expose()? })
    }

    pub fn payload(&self) -> Result<Payload> {
        Ok(match &self.pool {
            Some(pool) => pool.take_copy(&vec![0; pool.buffer_size()])?.into(),
            None => self.local.range(..)?.into(),
        })
    }
}

/// Turns back-pressure into the payload that must wait.
#[inline(always)]
pub fn unless_full(posted: verbs_core::Result<(), Refused<Payload>>) -> Result<Option<Payload>> {
    match posted.map_err(Refused::into_parts) {
        Ok(()) => Ok(None),
        Err((error, Some(payload))) if error.kind() == ErrorKind::QueueFull => Ok(Some(payload)),
        Err((error, _)) => Err(error.into()),
    }
}

/// [`End::poll`], for any fabric's completion queue.
macro_rules! poll {
    ($cq:ident) => {
        #[inline(always)]
        fn poll(&mut self, mut each: impl FnMut(Operation, Payload)) -> Result<usize> {
            self.$cq.poll_each(|completion| {
                completion.result()?;
                each(completion.operation(), completion.into_payload());
                Ok(())
            })
        }
    };
}
pub(crate) use poll;
