//! Teardown that has to wait for the completion queue.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::lane::Ring;
use super::{BATCH, Fetched};
use crate::wait::Deadline;

/// A flag that one thread raises and another watches.
#[derive(Debug, Default)]
pub struct Signal(AtomicBool);

impl Signal {
    /// Raises it.
    pub fn raise(&self) {
        self.0.store(true, Ordering::Release);
    }

    /// Lowers it, before the event can happen again.
    pub fn lower(&self) {
        self.0.store(false, Ordering::Release);
    }

    /// Whether it is raised.
    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }
}

/// When a deferred chore runs.
#[derive(Debug)]
pub enum Until {
    /// Every record that is in the completion queue now has been read.
    Drained,
    /// The signal is raised or the deadline has passed, and after that as for `Drained`.
    Signalled(Arc<Signal>, Deadline),
}

/// Teardown that may make slow calls.
pub type Chore = Box<dyn FnOnce() + Send>;

pub(super) enum Task {
    Run(Chore),
    Raise(Arc<Signal>),
    /// A destroyed queue with requests in flight.
    Sweep(Ring),
    CloseRoute(u32),
}

// SAFETY: a shared reference gives no access to the closure, and the other variants are `Sync`.
unsafe impl Sync for Task {}

/// The poller's tasks that are not due yet.
#[derive(Default)]
pub(super) struct Agenda {
    awaiting_signal: VecDeque<(Arc<Signal>, Deadline, Task)>,
    /// Each is due when `clock` reaches its time.
    awaiting_drain: VecDeque<(u64, Task)>,
    /// Counts records read, and jumps when the queue is found empty. Under a flood it never is,
    /// but once a whole queue's worth has been read, all that were there before are gone.
    clock: u64,
}

impl Agenda {
    pub fn is_empty(&self) -> bool {
        !self.awaits_signal() && !self.awaits_drain()
    }

    pub fn awaits_signal(&self) -> bool {
        !self.awaiting_signal.is_empty()
    }

    pub fn awaits_drain(&self) -> bool {
        !self.awaiting_drain.is_empty()
    }

    pub fn add(&mut self, until: Until, task: Task, capacity: usize) {
        match until {
            Until::Drained => self.awaiting_drain.push_back((self.clock + capacity as u64, task)),
            Until::Signalled(signal, deadline) => {
                self.awaiting_signal.push_back((signal, deadline, task))
            }
        }
    }

    /// Starts the wait for a drain of tasks whose signal or deadline has come.
    ///
    /// It takes the tasks in turn, and stops after a batch that must wait on. A poll then costs the same
    /// however many queues are closing.
    pub fn check_signals(&mut self, capacity: usize) {
        let (due, mut waiting) = (self.clock + capacity as u64, 0);
        for _ in 0..self.awaiting_signal.len() {
            match self.awaiting_signal.pop_front() {
                Some((signal, deadline, task)) if signal.is_raised() || deadline.has_passed() => {
                    self.awaiting_drain.push_back((due, task));
                }
                not_yet => {
                    self.awaiting_signal.extend(not_yet);
                    waiting += 1;
                    if waiting == BATCH {
                        break;
                    }
                }
            }
        }
    }

    /// Notes a read of the completion queue that began after every task was added.
    pub fn advance(&mut self, fetched: Fetched, capacity: usize) {
        self.clock += if fetched.drained { capacity } else { fetched.count } as u64;
    }

    pub fn pop_due(&mut self) -> Option<Task> {
        self.awaiting_drain.front().filter(|(due, _)| *due <= self.clock)?;
        self.awaiting_drain.pop_front().map(|(_, task)| task)
    }

    pub fn pop_any(&mut self) -> Option<Task> {
        let task = self.awaiting_drain.pop_front().map(|(_, task)| task);
        task.or_else(|| self.awaiting_signal.pop_back().map(|(_, _, task)| task))
    }
}
