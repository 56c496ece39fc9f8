//! Reserves: parts of the pool from which the [recency window](super::recency) displaces nothing.
//!
//! In a flood of new prompts the window covers the whole pool, as LRU would. A block in a reserve
//! is then still evicted only for one with a higher score. No one can tell a flood from a new
//! working set until it is reused, so each reserve is as small as its evidence is weak.

use super::scores::MAX_LEVEL;
use crate::eviction::messages::{Queue, Reserve};

/// The number of repeats that prove a prefix warm, and hot.
const WARM_REPEATS: u8 = 2;
const HOT_REPEATS: u8 = 16;

const NUM_LEVELS: usize = 2 * MAX_LEVEL as usize + 1;

impl Reserve {
    /// The reserve for a prefix that has been repeated this often.
    pub(super) fn for_repeats(num_repeats: u8, has_pool_overflowed: bool) -> Option<Self> {
        match num_repeats {
            HOT_REPEATS.. => Some(Self::Hot),
            1.. if !has_pool_overflowed => Some(Self::Early),
            WARM_REPEATS.. => Some(Self::Warm),
            _ => None,
        }
    }
}

/// The number of evictable blocks in each reserve, and at each level of priority.
pub struct Reserves {
    by_reserve: [usize; 4],
    by_level: [usize; NUM_LEVELS],
    /// The most early blocks that there have been.
    peak_early: usize,
}

impl Reserves {
    pub fn new() -> Self {
        Self {
            by_reserve: [0; 4],
            by_level: [0; NUM_LEVELS],
            peak_early: 0,
        }
    }

    /// Counts a block as it joins a queue, with the `change` 1, or leaves it, with -1.
    #[inline]
    pub fn count(&mut self, queue: Queue, change: isize) {
        let add = |count: &mut usize| *count = count.wrapping_add_signed(change);
        if let Some(level) = queue.level() {
            add(&mut self.by_level[index(level)]);
        }
        if let Some(reserve) = queue.reserve() {
            add(&mut self.by_reserve[reserve as usize]);
            let num_early = self.by_reserve[Reserve::Early as usize];
            self.peak_early = self.peak_early.max(num_early);
        }
    }

    /// Whether a reserve is within its part of the pool. If not, its blocks are like any others.
    pub fn holds(&self, reserve: Reserve, pool_blocks: usize) -> bool {
        let num_blocks = self.by_reserve[reserve as usize];
        match reserve {
            Reserve::Hot => num_blocks <= pool_blocks / 2,
            // Early repeats of more than this were a working set, and not a few hot prefixes.
            Reserve::Early => self.peak_early <= pool_blocks / 3,
            Reserve::Warm => num_blocks <= pool_blocks / 12,
            Reserve::Checkpoints => num_blocks <= pool_blocks / 16,
        }
    }

    /// Whether the blocks of this level and those above it are few enough to count as warm.
    pub fn holds_level(&self, level: i8, pool_blocks: usize) -> bool {
        self.by_level[index(level)..].iter().sum::<usize>() <= pool_blocks / 12
    }
}

fn index(level: i8) -> usize {
    (level + MAX_LEVEL) as usize
}
