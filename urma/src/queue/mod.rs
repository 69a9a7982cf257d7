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
pub(crate) use jfr::Jfr;
pub use receive_queue::{ReceiveQueue, ReceiveQueueBuilder};
pub use send_queue::{SendQueue, SendQueueBuilder};
use verbs_core::provider::with_fresh_number;
