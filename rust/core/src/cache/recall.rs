//! Setting each admitted request against the history: what it missed, and why.

use super::Cache;
use super::lookup::Path;
use crate::tables::UnusedName;
use crate::{Chain, Demand, Result};

/// The tokens that admitted requests did not find cached, by cause.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Misses {
    /// No request that the history remembers had them.
    pub never_seen: u64,
    /// They were cached once.
    pub evicted: u64,
    /// Full attention had them, but a state or a window was not kept there.
    pub state_missing: u64,
    /// They went with memory that an elastic pool gave up.
    pub given_away: u64,
    /// They lie past the last position where a hit can end.
    pub unaligned_tail: u64,
}

impl Cache {
    /// What admissions have missed so far.
    pub fn misses(&self) -> Misses {
        self.misses
    }

    /// How many cached blocks have been evicted to make room.
    pub fn num_evicted(&self) -> u64 {
        self.pool.num_evicted
    }

    /// Opens the table of a request that fits, and counts what it has missed.
    #[inline(never)]
    pub(super) fn open_with_history(
        &mut self,
        name: UnusedName<'_>,
        demand: &Demand<'_>,
        chain: &(impl Chain + ?Sized),
    ) -> Result<usize> {
        let (length, hash_size) = (demand.step.length, self.layout.settings.hash_size);
        let hit = demand.num_reused;
        let reusable = self.layout.longest_reusable(length).max(hit);
        let cached = match self.layout.groups.len() {
            1 => hit,
            _ => hit.max(Path::find(self, chain, reusable, length)?.longest_shared()),
        };
        let history = self.pool.history.as_mut().expect("the caller has looked");
        let depth = chain.num_hashes().min(length / hash_size);
        let trail = history.follow(chain, depth, cached / hash_size)?;
        let seen = (self.layout.align_down(trail.depth() * hash_size)).clamp(cached, reusable);
        let suspects = match history.has_given_away() {
            true => hit / hash_size..seen / hash_size,
            false => 0..0,
        };
        let suspects: Vec<_> = suspects
            .map(|it| chain.hash_at(it))
            .collect::<Result<_>>()?;

        // To come back after a preemption is no sign of reuse.
        let resumed = self.pool.claims.take_stretches(name.as_str());
        let place = self.tables.open(name);
        self.tables[place].stretches =
            resumed.unwrap_or_else(|| history.admit(&trail, cached / hash_size, length));
        // One block that is gone makes all after it useless.
        let mut given_from = seen;
        for (index, hash) in suspects.iter().enumerate() {
            if history.take_back(hash) {
                given_from = given_from.min(self.layout.align_down(hit + index * hash_size));
            }
        }
        if !demand.is_uncounted {
            let cached = cached.min(given_from);
            self.misses.state_missing += (cached - hit) as u64;
            self.misses.evicted += (given_from - cached) as u64;
            self.misses.given_away += (seen - given_from) as u64;
            self.misses.never_seen += (reusable - seen) as u64;
            self.misses.unaligned_tail += length.saturating_sub(reusable) as u64;
        }
        if let Some(adaptive) = self.pool.policy.adaptive() {
            adaptive.learn(history);
        }
        Ok(place)
    }
}
