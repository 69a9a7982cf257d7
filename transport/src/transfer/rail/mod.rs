//! What the engine needs of a NIC, whatever its fabric.

#[cfg(feature = "efa")]
mod efa;
mod fleet;
mod tcp;
#[cfg(feature = "urma")]
mod urma;
#[cfg(feature = "verbs")]
mod verbs;

use std::future::poll_fn;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) use fleet::Fleet;
pub(super) use tcp::TcpLink;
use verbs_core::{Domain, Payload};

use super::memory::Part;
use super::pump::{Halt, Stop, Work, pump};
use super::wire::{Ending, Key};
use super::{BoxFuture, Error, ErrorKind, Refused, Region, Result};
use crate::Fabric;

/// The most chunks in flight on one path.
const DEPTH: u32 = 64;
/// The most local pieces in a chunk on RDMA. Each makes every entry of a send queue longer.
const PIECES: u32 = 12;
/// The size of a NIC's completion queue, which is room for about a thousand paths.
const CAPACITY: u32 = 65_536;

/// Finishes a path's set-up with the target's descriptor. It blocks.
pub(super) type Connect = Box<dyn FnOnce(&[u8]) -> Result<Box<dyn Link>> + Send>;

/// One open NIC. Its methods that give no future block.
pub(super) trait Rail: Send + Sync {
    fn domain(&self) -> &dyn Domain;

    /// The largest registration, if the NIC says.
    fn max_region_size(&self) -> usize {
        usize::MAX
    }

    /// The key with which a peer reaches `part` through this NIC. It does not block.
    fn describe(&self, part: &Part) -> Result<Vec<u8>>;

    /// Whether the NIC itself reports nothing wrong.
    fn is_up(&self) -> bool;

    /// Starts the initiator's end of a path, and describes it.
    fn dial(self: Arc<Self>) -> Result<(Vec<u8>, Connect)>;

    /// Makes the target's end of a path, and describes it.
    fn answer(&self, theirs: &[u8]) -> Result<(Vec<u8>, Box<dyn Host>)>;

    /// Closes the endpoint that all paths share, if there is one and it existed at `time`.
    fn replace_endpoint(&self, _time: Instant) -> BoxFuture<'_, Result<()>> {
        Box::pin(async { Ok(()) })
    }
}

/// The target's end of a path.
pub(super) trait Host: Send + Sync {
    /// Ends when it is being taken away.
    fn lost(&self) -> BoxFuture<'_, ()> {
        Box::pin(std::future::pending())
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, Result<Ending>>;
}

/// As much of a request as one post moves.
pub(super) struct Chunk {
    pub is_put: bool,
    /// Its local side is `first` and then `rest`, and has `len` bytes in all.
    pub first: Region,
    pub rest: Vec<Region>,
    pub len: usize,
    pub grant: u64,
    /// In the segment on TCP, and otherwise in the part that `key` names.
    pub offset: u64,
    pub key: Option<Key>,
}

impl Chunk {
    /// Its local side, its key, and its range in the remote part.
    fn operands(&self, fabric: Fabric) -> Result<(Payload, &Key, Range<usize>)> {
        let lacking =
            || Error::new(ErrorKind::InvalidDescriptor, "transfer", "the peer gave no key");
        let (key, start) = (self.key.as_ref().ok_or_else(lacking)?, self.offset as usize);
        let piece = |it: &Region| it.store.operand(fabric, it.offset, it.len).map(Payload::from);
        let mut local = piece(&self.first)?;
        if !self.rest.is_empty() {
            let mut list = Vec::with_capacity(1 + self.rest.len());
            list.push(local);
            self.rest.iter().try_for_each(|it| piece(it).map(|piece| list.push(piece)))?;
            local = list.into();
        }
        Ok((local, key, start..start.saturating_add(self.len)))
    }
}

/// What one post can carry.
#[derive(Clone, Copy)]
pub(super) struct Capacity {
    pub len: usize,
    pub put_pieces: usize,
    pub get_pieces: usize,
}

/// A chunk's failure, and how far it reaches.
pub(super) enum Setback {
    /// Nothing was done, or the peer refused it cleanly. The path is sound.
    Request(Error),
    /// The device is done with its memory, but the path must be made anew.
    Path(Error),
    /// And the device may still have its memory.
    Lost(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Request(error)
    }
}

impl From<Setback> for Error {
    fn from(
        (Setback::Request(error) | Setback::Path(error) | Setback::Lost(error)): Setback,
    ) -> Self {
        error
    }
}

pub(super) trait Flight: Future<Output = Result<(), Setback>> + Send + Unpin {}

impl<F: Future<Output = Result<(), Setback>> + Send + Unpin> Flight for F {}

/// Classes the failures of a posting and of its request.
fn flight<F>(posted: Result<F, Refused<Payload>>) -> Result<impl Flight, Setback>
where
    F: Future<Output = Result<Payload, Refused<Payload>>> + Send + Unpin,
{
    let setback = |refused: Refused<Payload>| match refused.into_parts() {
        (error, Some(_)) => Setback::Path(error),
        (error, None) => Setback::Lost(error),
    };
    let mut request = posted.map_err(|refused| match (refused.kind(), setback(refused)) {
        (
            ErrorKind::InvalidInput | ErrorKind::OutOfRange | ErrorKind::TooLong,
            Setback::Path(error),
        ) => Setback::Request(error),
        (_, setback) => setback,
    })?;
    Ok(poll_fn(move |cx| Pin::new(&mut request).poll(cx).map(|end| end.map(drop).map_err(setback))))
}

/// The initiator's end of a path.
pub(super) trait Post: Send + Sync + 'static {
    const FABRIC: Fabric;
    const DEPTH: usize = DEPTH as usize;

    fn capacity(&self) -> Capacity;

    /// Dropped before it ends, it has posted nothing.
    fn post(&self, chunk: Chunk) -> impl Future<Output = Result<impl Flight, Setback>> + Send;

    /// Keeps whoever polls for its chunks awake for longer.
    fn spin_longer(&self, _time: Duration) {}

    /// Ends when the queue is being taken away.
    fn lost(&self) -> impl Future<Output = ()> + Send {
        std::future::pending()
    }

    /// Success proves that the device is done with every chunk. `is_idle` says that is known already.
    fn close(self, is_idle: bool) -> impl Future<Output = Result<()>> + Send;
}

/// A [`Post`] of any fabric.
pub(super) trait Link: Send + Sync {
    fn probe(&self, chunk: Chunk) -> BoxFuture<'_, Result<()>>;
    fn serve<'a>(&'a self, work: &'a mut Work, stop: BoxFuture<'a, Stop>) -> BoxFuture<'a, Halt>;
    fn shut(self: Box<Self>, is_idle: bool) -> BoxFuture<'static, Result<()>>;
}

impl<P: Post> Link for P {
    fn probe(&self, chunk: Chunk) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            tokio::select! {
                read = async { Ok(self.post(chunk).await?.await?) } => read,
                () = self.lost() => Err(replaced()),
            }
        })
    }

    fn serve<'a>(&'a self, work: &'a mut Work, stop: BoxFuture<'a, Stop>) -> BoxFuture<'a, Halt> {
        Box::pin(pump(self, work, async {
            tokio::select! {
                biased;
                stop = stop => stop,
                () = self.lost() => Stop::Replaced,
            }
        }))
    }

    fn shut(self: Box<Self>, is_idle: bool) -> BoxFuture<'static, Result<()>> {
        Box::pin(self.close(is_idle))
    }
}

pub(super) fn replaced() -> Error {
    Error::new(ErrorKind::Cancelled, "transfer", "an endpoint of the path was replaced")
}
