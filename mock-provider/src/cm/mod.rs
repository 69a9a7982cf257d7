//! The librdmacm face.
//!
//! Like the real library, it is a client of libibverbs. [`state`], [`ports`] and [`protocol`] play
//! the kernel, under one lock. [`calls`] plays the library, and blocks only outside that lock.

mod attributes;
mod bell;
mod calls;
mod devices;
mod directory;
mod exchange;
mod handle;
mod host;
mod message;
mod ports;
mod protocol;
mod state;

use std::ffi::c_int;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use ibverbs_sys::errno;

use host::{Host, Misuse};
use state::State;

/// Names an identifier, channel or event within one manager. It is never reused.
type Key = u64;

/// The error is an `errno`.
type Outcome<T = ()> = Result<T, c_int>;

/// One fabric's connection manager, in this process.
pub(crate) struct Manager {
    host: Arc<dyn Host>,
    state: Mutex<State>,
    acknowledged: Condvar,
}

impl Manager {
    fn new(host: Arc<dyn Host>) -> Arc<Self> {
        Arc::new_cyclic(|owner| Self {
            state: Mutex::new(State::new(owner.clone(), host.clone())),
            host,
            acknowledged: Condvar::new(),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Fires the timers that the fabric's clock has passed.
    pub(crate) fn tick(&self) {
        self.state().expire();
    }

    /// Reports what the program has left behind, and closes the manager's own devices.
    pub(crate) fn shut_down(&self) {
        let mut state = self.state();
        let leak = |call, what: String| self.host.report(Misuse::Leak, call, what);
        // A request that nobody fetched was never the program's.
        for (key, id) in state.ids.iter().filter(|(_, id)| id.is_known) {
            leak(
                "rdma_create_id",
                format!("rdma_cm_id {key} ({:?}) was never destroyed", id.phase),
            );
        }
        let is_private = |key| state.ids.values().any(|id| id.is_synchronous && id.channel == key);
        for key in state.channels.keys().filter(|&&key| !is_private(key)) {
            leak("rdma_create_event_channel", format!("event channel {key} was never destroyed"));
        }
        (state.exchange, state.devices) = (None, None);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn errno_of(error: std::io::Error) -> c_int {
    error.raw_os_error().unwrap_or(libc::EIO)
}

/// For the verbs that return null and set `errno`.
fn created<T>(object: *mut T) -> Outcome<*mut T> {
    if object.is_null() { Err(errno::get()) } else { Ok(object) }
}

/// For the verbs that return an `errno`.
fn succeeded(status: c_int) -> Outcome {
    if status == 0 { Ok(()) } else { Err(status) }
}
