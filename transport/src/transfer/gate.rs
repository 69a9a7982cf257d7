//! Counting work that is under way, so that it can be stopped and waited for.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::Notify;

const CLOSED: usize = 1;
const PASS: usize = 2;

#[derive(Default)]
pub(super) struct Gate {
    state: AtomicUsize,
    emptied: Notify,
}

/// One piece of work that a gate has let in.
pub(super) struct Pass(Arc<Gate>);

impl Gate {
    /// Gives nothing once the gate has closed.
    pub fn enter(self: &Arc<Self>) -> Option<Pass> {
        let enter = |state| (state & CLOSED == 0).then_some(state + PASS);
        self.state.fetch_update(Ordering::AcqRel, Ordering::Acquire, enter).ok()?;
        Some(Pass(self.clone()))
    }

    pub fn close(&self) {
        self.state.fetch_or(CLOSED, Ordering::AcqRel);
    }

    pub fn is_closed(&self) -> bool {
        self.state.load(Ordering::Acquire) & CLOSED != 0
    }

    pub fn is_empty(&self) -> bool {
        self.state.load(Ordering::Acquire) < PASS
    }

    /// Closes it, and waits until every pass has been dropped.
    pub async fn drain(&self) {
        self.close();
        let emptied = self.emptied.notified();
        if !self.is_empty() {
            emptied.await;
        }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        if self.0.state.fetch_sub(PASS, Ordering::AcqRel) == PASS | CLOSED {
            self.0.emptied.notify_waiters();
        }
    }
}
