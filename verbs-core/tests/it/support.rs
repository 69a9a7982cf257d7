//! Two connected ends on any fabric, and runtimes to run them on.

use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

pub use rdma_mock::{Fabric as Mock, Fault, Status};
pub use tokio::task::yield_now;
pub use verbs_core::provider::{Attachable, RawPollable};
pub use verbs_core::tokio::{AsyncQueue, InFlight, Polling, unblock};
pub use verbs_core::{Access, Buffer, ErrorKind, ExposedMemory, Pool, Refused, Result};

/// Only turns a hang into a failure.
pub const PATIENCE: Duration = Duration::from_secs(30);
pub const DEPTH: usize = 8;
pub const BUFFERS: usize = 256;
pub const SIZE: usize = 1024;

pub type QueueOf<E> = <<E as End>::Queue as Attachable>::CompletionQueue;
pub type CompletionOf<E> = verbs_core::Completion<<QueueOf<E> as RawPollable>::Details>;
pub type Posted<'a, E> = Result<InFlight<'a, QueueOf<E>, Buffer>, Refused<Buffer>>;

/// Declare it before the runtime: a mock is checked for misuse and leaks when it is dropped.
pub struct Network<K> {
    pub kind: K,
    pub mock: Option<Mock>,
}

impl<K> Network<K> {
    pub fn mock(&self) -> &Mock {
        self.mock.as_ref().expect("the test runs on the mock")
    }
}

/// An end's memory, all of which its peer can reach but the pool.
pub struct Memory {
    pub pool: Pool,
    pub exposed: ExposedMemory,
}

impl Memory {
    pub fn new(domain: &impl verbs_core::Domain) -> Self {
        let exposed = ExposedMemory::new(domain, SIZE, Access::REMOTE_READ_WRITE).unwrap();
        Self { pool: Pool::new(domain, BUFFERS, SIZE).unwrap(), exposed }
    }
}

/// One end of a connection with `DEPTH` slots each way, on a driver of its own.
pub trait End: Send + Sync + Sized + 'static {
    type Kind;
    type Queue: Attachable;
    /// The C function that ends a registration.
    const DEREGISTER: &str;

    async fn pair(network: &Network<Self::Kind>, polling: Polling) -> (Self, Self);
    fn completion_queue(network: &Network<Self::Kind>) -> QueueOf<Self>;
    fn queue(&self) -> &AsyncQueue<Self::Queue>;
    fn memory(&self) -> &Memory;
    fn receives_in_flight(&self) -> usize;
    fn post_send(&self, buffer: Buffer) -> impl Future<Output = Posted<'_, Self>> + Send;
    fn write(&self, buffer: Buffer)
    -> impl Future<Output = Result<Buffer, Refused<Buffer>>> + Send;
    async fn read(&self, buffer: Buffer, len: usize) -> Result<Buffer, Refused<Buffer>>;
    /// Gives the completions, and what must outlive them.
    async fn close(self) -> (Vec<CompletionOf<Self>>, Memory);

    fn pool(&self) -> &Pool {
        &self.memory().pool
    }

    fn send(&self, bytes: &[u8]) -> impl Future<Output = Buffer> + Send {
        let posted = self.post_send(self.pool().take_copy(bytes).unwrap());
        async { posted.await.unwrap().await.unwrap() }
    }

    /// Posts as many receives as fit.
    fn stock(&self) -> impl Future<Output = ()> + Send {
        async {
            for _ in 0..DEPTH {
                self.queue().post_recv(self.pool().take().unwrap()).await.unwrap();
            }
        }
    }

    /// The next message of a stocked queue, whose receive is posted again.
    fn take(&self) -> impl Future<Output = Vec<u8>> + Send {
        async {
            let buffer = self.queue().next_message().await.unwrap().into_buffer().unwrap();
            let bytes = buffer.to_vec();
            self.queue().post_recv(buffer).await.unwrap();
            bytes
        }
    }
}

pub fn runtime(threads: usize) -> tokio::runtime::Runtime {
    let mut builder = match threads {
        1 => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    builder.worker_threads(threads).enable_all().build().unwrap()
}

pub fn run_on<T>(threads: usize, test: impl Future<Output = T>) -> T {
    runtime(threads).block_on(async { tokio::time::timeout(PATIENCE, test).await.unwrap() })
}

/// On one thread, so that any blocked worker is a hang.
pub fn run<T>(test: impl Future<Output = T>) -> T {
    run_on(1, test)
}

pub async fn poll_once<F: Future>(mut future: Pin<&mut F>) -> Poll<F::Output> {
    std::future::poll_fn(|cx| Poll::Ready(future.as_mut().poll(cx))).await
}

pub async fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        yield_now().await;
    }
}

/// A slow call lasts until its test removes the fault, unless the test hangs.
pub const SLOW: Duration = PATIENCE.saturating_mul(2);
