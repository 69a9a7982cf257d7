//! Jetties, send queues, receive queues and groups.

mod builder;
mod endpoint;
mod group;
mod jetty;
mod jfr;
mod receive_queue;
mod send_queue;
mod settings;
mod teardown;

pub use builder::JettyBuilder;
pub(crate) use endpoint::{Endpoint, Handle};
pub use group::JettyGroup;
pub use jetty::{Jetty, UnboundJetty};
pub use receive_queue::{ReceiveQueue, ReceiveQueueBuilder};
pub use send_queue::{SendQueue, SendQueueBuilder};

use crate::{Error, ErrorKind, Result};

/// Creates queues until one has a number that is free to route, which `create` shows by `Ok(Ok(_))`.
///
/// A device reuses a number at once, while the poller may still hold records of its last owner. Each
/// such queue is kept meanwhile, so that the next one gets another number.
fn with_fresh_number<T, S>(mut create: impl FnMut() -> Result<Result<T, S>>) -> Result<T> {
    const ATTEMPTS: usize = 1024;
    let mut spares = Vec::new();
    while spares.len() < ATTEMPTS {
        match create()? {
            Ok(queue) => return Ok(queue),
            Err(spare) => spares.push(spare),
        }
    }
    Err(Error::new(
        ErrorKind::Busy,
        "create",
        "the device gives only numbers that were just in use",
    )
    .with_cure("poll the completion queue, then try again"))
}
