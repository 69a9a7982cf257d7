//! tokio streams and bulk transfers over RDMA, with a fallback to TCP.

#![forbid(unsafe_code)]
#![allow(dead_code)]

mod config;
mod fabric;
mod nic;
mod policy;
mod stats;
mod transport;

pub use config::{Config, ConfigError};
pub use fabric::{Fabric, Fallback, FallbackReason};
pub use policy::{Failure, Mode, Policy, Ticket, Verdict};
pub use stats::{Class, Counter, Counters, Latencies, Latency, Stage, Stats};
pub use transport::Transport;
