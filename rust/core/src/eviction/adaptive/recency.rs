//! The recency window: the age up to which blocks are evicted as LRU would, whatever their scores.
//!
//! Scores come from past traffic, so they are wrong whenever the traffic changes. The window is the
//! widest of three answers to that. At its widest, `T`, it covers all that LRU would hold.
//!
//! 1. [`Latest`] covers the last few requests, since a follow-up can always come.
//! 2. [`Streak`] notices a change before it has cost a hit. Scores can only gain on a reuse that
//!    LRU would miss, so when those stop coming, the window covers all that has come since.
//! 3. [`Regret`] notices hits that were lost all the same, and widens the window toward `T`.
//!
//! For example, on a busy chat server every third request comes back too late for LRU, and the
//! window is 8. Then a client sends 150 new documents. At the tenth, the streak is three times its
//! usual length, and from there the window grows by one for each. So their second pass hits them
//! all.

use std::collections::VecDeque;

use crate::error::Result;
use crate::history::Outcome;
use crate::saved::{Reader, Writer};

/// The most requests that [`Latest`] covers, and the part of the pool that they may fill.
const NUM_LATEST: usize = 8;
const LATEST_DIVISOR: usize = 9;

/// How many times its usual requests, or its usual new tokens, make a streak unusual.
const UNUSUAL_REQUESTS: f32 = 3.0;
const UNUSUAL_TOKENS: f32 = 8.0;
/// The number of streaks, or of prompts, that a usual size is a mean of.
const MEMORY: f32 = 32.0;
/// The fewest new prompts in a row that count as a burst.
const SHORTEST_BURST: u64 = 3;

/// The regret at which the window starts to widen, and at which it reaches `T`.
const TOLERATED_REGRET: f32 = 2.5;
const MAX_REGRET: f32 = 4.0;
/// The most regret that past gains can cancel.
const MAX_CREDIT: f32 = 16.0;
/// The part of the regret that fades with each tick, so that the scores are tried again.
const FADE: f32 = 1.0 / 512.0;
/// The part of past gains that fades during an unusual streak. They say little of new traffic.
const FADE_IN_STREAK: f32 = 1.0 / 50.0;

/// What the window asks of the choice of a victim.
#[derive(Default, Clone, Copy)]
pub struct RecencyWindow {
    /// The greatest age that is inside the window.
    pub age: u64,
    /// Whether hits are being lost to LRU, so that the [reserves](super::reserves) must give way
    /// too.
    pub is_losing: bool,
    /// Whether the latest few prompts have all been new.
    pub is_burst: bool,
}

impl RecencyWindow {
    /// The window under which neither a score nor a reserve counts.
    pub const EVERYTHING: Self = Self {
        age: u64::MAX,
        is_losing: true,
        is_burst: false,
    };
}

#[derive(Default)]
pub struct Recency {
    latest: Latest,
    streak: Streak,
    regret: Regret,
    /// The number of ticks for which a loss inside a streak still counts.
    losing_for: u64,
    num_new_in_a_row: u64,
}

impl Recency {
    /// Updates the window from a request's outcome, in a pool that holds `pool_tokens`.
    pub fn observe(&mut self, outcome: &Outcome, pool_tokens: usize) -> RecencyWindow {
        let widest = outcome.lru_lifetime + 1;
        let latest = self.latest.observe(outcome, pool_tokens);
        let streak = self.streak.observe(outcome).min(widest);
        let regret = self.regret.observe(outcome, streak > 0);
        let has_lost = streak > 0 && outcome.lru_hit > outcome.hit + outcome.length / 8;
        self.losing_for = if has_lost {
            widest
        } else {
            self.losing_for.saturating_sub(1)
        };
        let is_new = outcome.reused < outcome.length / 2;
        self.num_new_in_a_row = if is_new { self.num_new_in_a_row + 1 } else { 0 };
        RecencyWindow {
            is_burst: self.num_new_in_a_row >= SHORTEST_BURST,
            age: latest.max(streak).max((regret * widest as f32) as u64),
            is_losing: self.losing_for > 0 || regret > 0.0,
        }
    }

    /// Saves the long means. The rest is about the latest requests, whose blocks do not last.
    pub fn save(&self, writer: &mut Writer) {
        writer.put(self.streak.usual_requests);
        writer.put(self.streak.usual_tokens);
        writer.put(self.streak.num_streaks);
        writer.put(self.regret.usual_length);
        writer.put(self.regret.sum);
    }

    pub fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let mut recency = Self::default();
        recency.streak.usual_requests = reader.get(0.0..=1e18)?;
        recency.streak.usual_tokens = reader.get(0.0..=1e18)?;
        recency.streak.num_streaks = reader.get(0.0..=MEMORY)?;
        recency.regret.usual_length = reader.get(0.0..=1e18)?;
        recency.regret.sum = reader.get(-MAX_CREDIT..=2.0 * MAX_REGRET)?;
        Ok(recency)
    }
}

/// The tokens that the window keeps for each of the latest requests, the newest first. Those are
/// its whole conversation, hit or not, less a start that was cached for others.
#[derive(Default)]
struct Latest(VecDeque<usize>);

impl Latest {
    /// Returns how many earlier requests fit beside this one. A large request thus narrows the
    /// window just when the pool is fullest, which is when a window would cost the most.
    fn observe(&mut self, outcome: &Outcome, pool_tokens: usize) -> u64 {
        self.0.truncate(NUM_LATEST);
        self.0
            .push_front(outcome.length - outcome.hit.min(outcome.shared));
        let mut sum = 0;
        let fitting = self.0.iter().take_while(|&&tokens| {
            sum += tokens;
            sum <= pool_tokens / LATEST_DIVISOR
        });
        fitting.skip(1).count() as u64
    }
}

/// The requests since the last reuse that LRU would have missed.
#[derive(Default)]
struct Streak {
    num_requests: u64,
    num_new_tokens: usize,
    usual_requests: f32,
    usual_tokens: f32,
    num_streaks: f32,
}

impl Streak {
    /// Returns the streak's length if that is unusual, and otherwise 0.
    fn observe(&mut self, outcome: &Outcome) -> u64 {
        self.num_new_tokens += outcome.length - outcome.reused;
        let most_requests = UNUSUAL_REQUESTS * (1.0 + self.usual_requests);
        let most_tokens = UNUSUAL_TOKENS * self.usual_tokens;
        let (requests, tokens) = (self.num_requests as f32, self.num_new_tokens as f32);
        if outcome.reused - outcome.lru_hit > outcome.length / 4 {
            // A streak counts only up to its limits, so that one change does not hide the next.
            self.num_streaks = MEMORY.min(self.num_streaks + 1.0);
            let tokens = tokens.min(most_tokens + outcome.length as f32);
            self.usual_requests +=
                (requests.min(most_requests) - self.usual_requests) / self.num_streaks;
            self.usual_tokens += (tokens - self.usual_tokens) / self.num_streaks;
            (self.num_requests, self.num_new_tokens) = (0, 0);
            return 0;
        }
        self.num_requests += 1;
        let is_unusual = requests + 1.0 > most_requests || tokens > most_tokens;
        if is_unusual { self.num_requests } else { 0 }
    }
}

/// The hits that LRU would have had, less the real ones, counted in prompts of the usual length.
///
/// It is a cumulative sum (CUSUM) that fades. A policy that keeps losing is held at the tolerated
/// regret, and so loses about `TOLERATED_REGRET * FADE` of the hits, which is under 1%.
#[derive(Default)]
struct Regret {
    sum: f32,
    usual_length: f32,
}

impl Regret {
    /// Returns the part of its widest that the window should have, from 0 to 1.
    fn observe(&mut self, outcome: &Outcome, is_in_streak: bool) -> f32 {
        let length = outcome.length as f32;
        self.usual_length += (length - self.usual_length) / MEMORY;
        // No one prompt counts as more than four.
        let unit = self.usual_length.max(length / 4.0).max(1.0);
        let sum = self.sum + (outcome.lru_hit as f32 - outcome.hit as f32) / unit;
        let fade = if is_in_streak && sum < 0.0 {
            FADE_IN_STREAK
        } else {
            FADE
        };
        self.sum = (sum * (1.0 - fade)).clamp(-MAX_CREDIT, 2.0 * MAX_REGRET);
        ((self.sum - TOLERATED_REGRET) / (MAX_REGRET - TOLERATED_REGRET)).clamp(0.0, 1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POOL_TOKENS: usize = 100_000;
    const LRU_LIFETIME: u64 = 100;

    fn outcome(length: usize, reused: usize, hit: usize, lru_hit: usize) -> Outcome {
        Outcome {
            length,
            reused,
            hit,
            lru_hit,
            shared: 0,
            lru_lifetime: LRU_LIFETIME,
        }
    }

    /// Observes a request several times, and returns the last window.
    fn repeat(recency: &mut Recency, count: usize, outcome: Outcome) -> RecencyWindow {
        let windows = (0..count).map(|_| recency.observe(&outcome, POOL_TOKENS));
        windows.last().unwrap()
    }

    /// A server where every third request comes back too late for either policy.
    fn busy_server() -> Recency {
        let mut recency = Recency::default();
        for _ in 0..100 {
            repeat(&mut recency, 2, outcome(1_000, 0, 0, 0));
            repeat(&mut recency, 1, outcome(1_000, 900, 0, 0));
        }
        recency
    }

    #[test]
    fn an_unusual_streak_is_covered_from_its_start_until_a_late_reuse_ends_it() {
        let (mut recency, new) = (busy_server(), outcome(1_000, 0, 0, 0));
        assert_eq!(repeat(&mut recency, 9, new).age, 8);
        assert_eq!(repeat(&mut recency, 1, new).age, 10);
        assert_eq!(repeat(&mut recency, 500, new).age, LRU_LIFETIME + 1);
        assert_eq!(repeat(&mut recency, 1, outcome(1_000, 900, 0, 0)).age, 8);
    }

    #[test]
    fn a_few_large_prompts_are_an_unusual_streak_too() {
        assert_eq!(
            repeat(&mut busy_server(), 2, outcome(20_000, 0, 0, 0)).age,
            2
        );
    }

    #[test]
    fn lost_hits_widen_the_window_and_time_narrows_it_again() {
        let (mut recency, late) = (busy_server(), outcome(1_000, 900, 0, 0));
        let lost = outcome(1_000, 900, 0, 900);
        assert!(!repeat(&mut recency, 2, lost).is_losing);
        let window = repeat(&mut recency, 3, lost);
        assert_eq!((window.age, window.is_losing), (LRU_LIFETIME + 1, true));
        assert_eq!(repeat(&mut recency, 400, late).age, 8);
    }

    #[test]
    fn the_latest_requests_count_with_their_own_history_but_not_with_a_shared_start() {
        let turn = outcome(5_000, 4_900, 4_900, 0);
        assert_eq!(repeat(&mut busy_server(), 9, turn).age, 1);
        let question = Outcome {
            shared: 4_900,
            ..turn
        };
        assert_eq!(repeat(&mut busy_server(), 9, question).age, 8);
    }

    #[test]
    fn gains_pay_for_losses() {
        let mut recency = busy_server();
        repeat(&mut recency, 10, outcome(1_000, 900, 900, 0));
        assert!(!repeat(&mut recency, 6, outcome(1_000, 900, 0, 900)).is_losing);
    }
}
