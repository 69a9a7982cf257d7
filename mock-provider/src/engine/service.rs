//! The thread that keeps a fabric moving while the program makes no calls.
//!
//! It starts when it is first needed, and sleeps without a timeout when nothing is pending.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::os::{self, Bell};
use super::{Engine, State};

/// How long a hostile fabric waits for a call before it moves by itself. Waiting is what keeps a
/// run repeatable, so it is brief only while the program may be asleep on a completion channel.
const PATIENCE: Duration = Duration::from_millis(250);
const PATIENCE_WHEN_ARMED: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(super) struct Service {
    bell: Option<Arc<Bell>>,
    /// The hostile wait in progress: its start, length, and the calls and the clock at its start.
    watch: Option<(Instant, Duration, u64, Duration)>,
    roused: bool,
}

impl Service {
    pub fn is_parked(&self) -> bool {
        self.watch.is_none() && !self.roused
    }

    pub fn is_patient(&self) -> bool {
        !self.roused && self.watch.is_some_and(|watch| watch.1 == PATIENCE)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if let Some(bell) = &self.bell {
            bell.ring();
        }
    }
}

impl State {
    /// Makes the thread look at the state again.
    pub(super) fn rouse_service(&mut self) {
        if std::mem::replace(&mut self.service.roused, true) {
            return;
        }
        if let Some(bell) = &self.service.bell {
            return bell.ring();
        }
        match spawn(self.engine.clone()) {
            Ok(bell) => self.service.bell = Some(bell),
            Err(error) => {
                self.service.roused = false;
                super::checker::print(format_args!("cannot start the fabric's thread: {error}"));
            }
        }
    }

    /// Does what is due, and says how long to sleep.
    fn attend(&mut self) -> Option<Duration> {
        // Nothing below needs to ring the bell.
        self.service.roused = true;
        let timeout = if self.is_hostile() {
            self.attend_hostile()
        } else if self.is_immediate() {
            self.fire_due_timers();
            self.run();
            self.schedule.next_timer().map(|time| time.saturating_sub(self.now()))
        } else {
            None
        };
        self.service.roused = false;
        timeout
    }

    fn attend_hostile(&mut self) -> Option<Duration> {
        let patience = if self.schedule.armed > 0 { PATIENCE_WHEN_ARMED } else { PATIENCE };
        if let Some((start, _, calls, clock)) = self.service.watch {
            let waited = start.elapsed();
            if waited < patience {
                self.service.watch = Some((start, patience, calls, clock));
                return Some(patience - waited);
            }
            // A program that calls this seldom would otherwise stretch every timeout.
            if u128::from(self.schedule.calls - calls) * 20 < waited.as_micros() {
                self.advance((clock + waited).saturating_sub(self.now()));
            }
        }
        let pending = self.schedule.has_tasks() || self.schedule.next_timer().is_some();
        self.service.watch =
            pending.then(|| (Instant::now(), patience, self.schedule.calls, self.now()));
        pending.then_some(patience)
    }
}

fn spawn(engine: Weak<Engine>) -> std::io::Result<Arc<Bell>> {
    let bell = Arc::new(Bell::new()?);
    let shared = bell.clone();
    let body =
        move || while catch_unwind(AssertUnwindSafe(|| turn(&engine, &shared))).unwrap_or(true) {};
    os::spawn("rdma-mock", body).map(|()| bell)
}

/// Works and then sleeps once, and tells whether the engine still exists.
fn turn(engine: &Weak<Engine>, bell: &Bell) -> bool {
    let Some(timeout) = engine.upgrade().map(|engine| engine.lock().attend()) else { return false };
    if os::poll(&mut [os::readable(bell.fd())], timeout) == Ok(1) {
        bell.silence();
    }
    true
}
