//! Sharing the posted receives out. No more are promised than are posted, so none is ever missing.

use std::collections::VecDeque;

use crate::stream::session::Appetite;

/// The most that a connection holds when receives are scarce.
const RATION: u64 = 4;

/// One connection's part.
#[derive(Debug, Default)]
pub struct Share {
    held: u64,
    is_in_line: bool,
    has_turn: bool,
}

impl Share {
    /// Whether settling would change nothing.
    pub fn suits(&self, appetite: Appetite) -> bool {
        self.held == appetite.held && appetite.welcome == 0 && !self.has_turn
    }

    pub fn give_turn(&mut self) {
        (self.is_in_line, self.has_turn) = (false, true);
    }
}

#[derive(Debug, Default)]
pub(super) struct Budget {
    pub posted: u64,
    /// The most that can be posted.
    pub ceiling: u64,
    /// More should be registered and posted.
    pub is_short: bool,
    promised: u64,
    /// The tokens of the connections that have none, and whose peers wait.
    line: VecDeque<u64>,
}

impl Budget {
    /// Takes back what a connection has used, and says how many more it gets.
    ///
    /// Only half of the receives are ever given unasked. The rest go to frames that are ready, so they
    /// come back at once, and any number of connections make progress.
    pub fn settle(&mut self, token: u64, share: &mut Share, appetite: Appetite) -> u64 {
        let Appetite { held, needed, welcome, is_active } = appetite;
        self.promised = self.promised - share.held + held;
        let unasked = match is_active {
            // No connection gets more than it leaves for the others.
            true => (self.ceiling / 2).saturating_sub(self.promised + held).div_ceil(2),
            false => (self.posted / 4).max(self.posted.min(32) / 2).saturating_sub(self.promised),
        };
        let wanted = needed.min(RATION.saturating_sub(held)).max(welcome.min(unasked));
        self.is_short |= wanted > self.free() && self.posted < self.ceiling;
        let is_next = std::mem::take(&mut share.has_turn) || self.line.is_empty();
        let given = if is_next { wanted.min(self.free()) } else { 0 };
        self.promised += given;
        share.held = held + given;
        if needed > 0 && share.held == 0 && !std::mem::replace(&mut share.is_in_line, true) {
            self.line.push_back(token);
        }
        given
    }

    fn free(&self) -> u64 {
        self.posted.saturating_sub(self.promised)
    }

    pub fn can_serve(&self) -> bool {
        !self.line.is_empty() && self.free() > 0
    }

    /// Whose turn it is, if there is anything to give.
    pub fn next_in_line(&mut self) -> Option<u64> {
        self.can_serve().then(|| self.line.pop_front()).flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn budget(posted: u64, ceiling: u64) -> Budget {
        Budget { posted, ceiling, ..Budget::default() }
    }

    fn hungry(held: u64, needed: u64) -> Appetite {
        Appetite { held, needed, welcome: 128, is_active: true }
    }

    #[test]
    fn half_is_kept_for_those_who_ask() {
        let mut budget = budget(64, 64);
        let mut give = |needed| budget.settle(0, &mut Share::default(), hungry(0, needed));
        assert_eq!([0; 8].map(&mut give), [16, 8, 4, 2, 1, 1, 0, 0]);
        assert_eq!([1, 100].map(give), [1, RATION]);
    }

    #[test]
    fn idle_connections_never_make_it_grow() {
        let mut budget = budget(32, 1024);
        let idle = Appetite { welcome: 1, ..Appetite::default() };
        let given: u64 =
            (0..1000).map(|token| budget.settle(token, &mut Share::default(), idle)).sum();
        assert_eq!((given, budget.is_short), (16, false));
        budget.settle(0, &mut Share::default(), hungry(0, 0));
        assert!(budget.is_short);
    }

    #[test]
    fn those_who_wait_are_served_in_turn() {
        let (mut budget, mut shares) = (budget(4, 4), <[Share; 3]>::default());
        let given = [0, 1, 2].map(|it| budget.settle(it, &mut shares[it as usize], hungry(0, 9)));
        assert_eq!((given, budget.next_in_line()), ([4, 0, 0], None));
        assert_eq!(budget.settle(0, &mut shares[0], hungry(0, 9)), 0, "it jumped the line");
        for token in [1, 2, 0] {
            assert_eq!(budget.next_in_line(), Some(token));
            let share = &mut shares[token as usize];
            share.give_turn();
            assert_eq!(budget.settle(token, share, hungry(0, 9)), 4);
            budget.settle(token, share, Appetite::default());
        }
    }
}
