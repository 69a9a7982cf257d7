//! When not to look at a ring.
//!
//! A look takes the next slot into this core's cache, and the writer then stalls while it takes the
//! slot back. So a reader that knows it is too early stays away, for a few microseconds at most.

use std::time::{Duration, Instant};

const LONGEST_WAIT: u32 = 1000;
const GATHERING: Duration = Duration::from_micros(4);

#[derive(Default)]
pub(super) struct Pace {
    quiet_until: Option<Instant>,
    /// Looks since the quiet ended.
    looks: u32,
    is_timing: bool,
    /// Nanoseconds after which most replies have been there.
    reply_time: u32,
}

impl Pace {
    #[inline]
    pub fn allows_look(&mut self) -> bool {
        if self.quiet_until.is_some_and(|end| Instant::now() < end) {
            return false;
        }
        (self.quiet_until, self.looks) = (None, self.looks.wrapping_add(1));
        true
    }

    pub fn hurry(&mut self) {
        (self.quiet_until, self.is_timing) = (None, false);
    }

    /// A requester has sent a request that is alone in flight.
    #[inline]
    pub fn await_reply(&mut self) {
        if !std::mem::replace(&mut self.is_timing, true) {
            self.quiet_until = Some(Instant::now() + Duration::from_nanos(self.reply_time.into()));
            self.looks = 0;
        }
    }

    /// Learns from a reply. The steps settle where three first looks in four find it.
    #[inline]
    pub fn note_reply(&mut self) {
        if std::mem::take(&mut self.is_timing) {
            self.reply_time = match self.looks {
                0 | 1 => self.reply_time.saturating_sub(4),
                _ => (self.reply_time + 12).min(LONGEST_WAIT),
            };
        }
    }

    /// A responder has caught up with a stream of requests.
    #[inline]
    pub fn let_requests_gather(&mut self) {
        self.quiet_until = Some(Instant::now() + GATHERING);
    }
}
