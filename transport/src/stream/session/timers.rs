//! What a session does as time passes: it gives credits back, checks on the peer, and gives up.

use std::ops::Deref;
use std::time::{Duration, Instant};

use super::watchdog::Watchdog;
use super::{End, Session};

/// The longest time between ticks while anything is going on. Peers rely on it to get credits back.
const TICK: Duration = Duration::from_secs(1);
/// How long the last frames of a peer that has hung up may take to be polled.
const STRAGGLERS: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Timers {
    /// Counts of events, which the data path keeps in place of times.
    pub heard: u64,
    pub moved: u64,
    pub completed: u64,
    moved_at_last_tick: u64,
    moved_at_last_release: Option<u64>,
    silence: Watchdog,
    has_pinged: bool,
    sends: Watchdog,
    gap: Watchdog,
    hoard: Watchdog,
    close: Watchdog,
    is_dormant: bool,
}

impl<B: Deref<Target = [u8]>> Session<B> {
    /// Does what is due, and says when to call again. An error is what the peer failed to do in time.
    pub fn tick(&mut self, now: Instant) -> Result<Duration, &'static str> {
        let (interval, timeout) = (self.limits.keepalive_interval, self.limits.keepalive_timeout);
        let is_idle = self.timers.moved == self.timers.moved_at_last_tick;
        self.timers.moved_at_last_tick = self.timers.moved;
        self.wallet.end_streak();
        self.lender.decay();
        if is_idle {
            self.wallet.repeat_want();
            self.rest();
        }

        let is_missing = self.inbox.early_frames() > 0
            || self.inbox.frames() < self.frames_claimed
            || self.peer_total.is_some_and(|total| self.inbox.total() < total);
        let (is_hoarding, is_closing) = (self.lender.with_peer() > 1, self.told == End::Closed);
        let is_ending = !self.sends_frames();
        let timers = &mut self.timers;
        let silence = timers.silence.check(true, timers.heard, now);
        let gap = timers.gap.check(is_missing, self.inbox.frames(), now);
        if timers.has_pinged && silence >= interval + timeout {
            return Err("it did not answer a keepalive");
        } else if timers.sends.check(self.in_flight > 0, timers.completed, now) >= timeout {
            return Err("it did not acknowledge a message");
        } else if gap >= if self.has_hung_up { STRAGGLERS.min(timeout) } else { timeout } {
            return Err("a message of its never arrived");
        } else if timers.hoard.check(is_hoarding, timers.moved, now)
            >= interval + timeout + 3 * TICK
        {
            return Err("it kept credits that it did not use");
        } else if timers.close.check(is_closing, timers.completed, now) >= timeout {
            return Err("it did not answer a close");
        }

        let is_silent = silence >= interval;
        if is_silent && !timers.has_pinged {
            // After a stall of this process, the peer still gets its full time to answer.
            timers.silence = Watchdog::default();
            timers.silence.check(true, timers.heard, now.checked_sub(interval).unwrap_or(now));
            (self.owes_ping, self.owes_probe) = (true, true);
        }
        timers.has_pinged = is_silent;
        let dogs = [&timers.sends, &timers.gap, &timers.hoard, &timers.close];
        timers.is_dormant =
            is_idle && !is_silent && !is_ending && !dogs.iter().any(|dog| dog.is_running());
        Ok(if timers.is_dormant { interval - silence } else { self.tick_period() })
    }

    /// The time between ticks while anything is going on.
    pub fn tick_period(&self) -> Duration {
        TICK.min(self.limits.keepalive_interval).min(self.limits.keepalive_timeout)
    }

    /// Whether the next tick was put off, and must now come within the usual period after all.
    pub fn is_stirring(&self) -> bool {
        self.timers.is_dormant
            && (self.timers.moved != self.timers.moved_at_last_tick || !self.sends_frames())
    }

    /// Says how soon to tick after a stirring.
    pub fn stir(&mut self) -> Duration {
        self.timers.is_dormant = false;
        self.tick_period()
    }

    /// An idle connection holds no receive on either side, unless the peer has one to spare.
    fn rest(&mut self) {
        let is_news = self.timers.moved_at_last_release != Some(self.timers.moved);
        if self.wallet.credits() > 1 || is_news {
            self.timers.moved_at_last_release = Some(self.timers.moved);
            self.wallet.release();
        }
        self.lender.rest();
        self.inbox.shrink();
    }
}
