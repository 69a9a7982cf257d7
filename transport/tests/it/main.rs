//! The transport, as a user sees it.

mod config;
mod policy;
mod stats;
