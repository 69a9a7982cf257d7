//! What the connection manager needs from its fabric.

use std::path::PathBuf;
use std::time::Duration;

use ibverbs_sys::{Library, ibv_qp};

use super::Outcome;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Misuse {
    DeadHandle,
    WrongOrder,
    Unacknowledged,
    WouldCrash,
    Leak,
}

pub(super) trait Host: Send + Sync {
    fn verbs(&self) -> Option<Library>;
    fn folder(&self) -> Option<PathBuf>;
    fn now(&self) -> Duration;
    fn can_reach(&self, from: usize, to: usize) -> bool;
    fn queue_pair(&self, device: usize, number: u32) -> Option<*mut ibv_qp>;
    fn enter(&self, call: &'static str) -> Outcome;
    fn report(&self, misuse: Misuse, call: &'static str, what: String);
}
