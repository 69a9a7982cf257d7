//! Jetties, send queues, receive queues and groups.

mod builder;
mod endpoint;
mod group;
mod jetty;
mod jfr;
mod listing;
mod send_queue;
mod settings;
mod shared_receive;
mod teardown;

pub use builder::JettyBuilder;
pub(crate) use endpoint::{Endpoint, Handle};
pub use group::JettyGroup;
pub use jetty::{Jetty, UnboundJetty};
pub(crate) use jfr::Jfr;
pub(crate) use listing::{Listing, Listings};
pub use send_queue::{SendQueue, SendQueueBuilder};
pub use shared_receive::{SharedReceiveQueue, SharedReceiveQueueBuilder, SharedReceiveQueueHandle};
use verbs_core::provider::with_fresh_number;
