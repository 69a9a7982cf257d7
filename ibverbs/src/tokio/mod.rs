//! Requests as futures, on tokio.
//!
//! ```no_run
//! use ibverbs::tokio::{AsyncQueuePair, Driver};
//! use ibverbs::{CompletionQueue, Device, Pool, ProtectionDomain, QueuePair, QueuePairDescriptor};
//!
//! # async fn run(exchange: fn(Vec<u8>) -> Vec<u8>) -> ibverbs::Result<()> {
//! let context = Device::first()?.open()?;
//! let domain = ProtectionDomain::new(&context)?;
//! let pool = Pool::new(&domain, 64, 4096)?;
//!
//! let driver = Driver::spawn(CompletionQueue::builder(&context, 1024).events(true).build()?)?;
//! let qp = QueuePair::builder(&domain, &driver).build()?;
//! let theirs = QueuePairDescriptor::from_bytes(&exchange(qp.descriptor().to_bytes()))?;
//! let qp = AsyncQueuePair::new(&driver, qp.connect(&theirs)?)?;
//!
//! qp.post_recv(pool.take()?).await?;
//! let buffer = qp.send(pool.take_copy(b"hello")?).await?;
//! let reply = qp.next_message().await?;
//! # Ok(())
//! # }
//! ```

mod queue_pair;

use std::os::fd::AsFd;

pub use queue_pair::AsyncQueuePair;
use verbs_core::provider::Readable;

use crate::{CompletionQueue, Context, Event, Events, Result};

verbs_core::reexport_tokio!();

/// A subscription to a device's [`Event`]s. Every subscriber sees every event.
#[derive(Debug)]
pub struct AsyncEvents {
    readable: Readable,
    events: Events,
}

impl AsyncEvents {
    /// Watches `context` on the current runtime.
    pub fn new(context: &Context) -> Result<Self> {
        let events = context.events()?;
        Ok(Self { readable: Readable::new(events.as_fd())?, events })
    }

    /// Waits for the next event.
    ///
    /// # Cancel safety
    ///
    /// An event is taken only in the poll that ends the future, so none is lost.
    pub async fn next(&mut self) -> Result<Event> {
        self.readable.until(|| self.events.poll()).await
    }
}
