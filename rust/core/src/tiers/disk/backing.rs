//! When eviction may count on the disk, and let go sooner of the blocks that it has.
//!
//! A disk that gets only [some blocks](super::selection) adds its size to memory's only if memory
//! keeps the others. So the policy is told of a block on such a disk, provided that
//!
//! - a read is much quicker than a prefill,
//! - the host has room to read the prefix that ends with the block, and
//! - the disk will keep the block for longer than memory would.
//!
//! For example, memory's blocks turn over in ten minutes, and the disk's lowest value is two hours
//! old. A block with a chance of a third stays there for 40 minutes, so it can leave memory early.

use super::jobs::{DiskKey, DiskOutcome};
use super::state::Disk;
use super::writes::Offered;
use crate::admission::Seconds;
use crate::ids::Key;

/// Reads are quick if one of this many tokens takes at most this part of their prefill's time.
const USUAL_TOKENS: usize = 8192;
const QUICK_READ: f64 = 0.5;

/// The time in which requests add as many blocks as memory holds, from sums that fade as they do.
#[derive(Default)]
pub struct Turnover {
    /// The new blocks, as a part of memory's.
    turns: f64,
    seconds: Seconds,
    counted_at: Option<Seconds>,
}

impl Turnover {
    pub fn count(&mut self, num_new: usize, num_in_memory: usize, now: Seconds) {
        if let Some(before) = self.counted_at.replace(now) {
            let added = num_new as f64 / num_in_memory as f64;
            self.turns = self.turns / (1.0 + added) + added;
            self.seconds = self.seconds / (1.0 + added) + (now - before).max(0.0);
        }
    }

    fn is_shorter_than(&self, time: Seconds) -> bool {
        self.seconds < time * self.turns
    }
}

impl Disk<'_> {
    /// Tells the policy which blocks of a keep or a write it may count on the disk for.
    pub(super) fn tell_policy<'a>(
        &mut self,
        answers: impl Iterator<Item = (&'a Offered, &'a DiskOutcome)>,
    ) {
        let writes = &self.state.writes;
        if !writes.is_selective() || !self.are_reads_quick() {
            return;
        }
        let (max_blocks, pool) = (self.max_blocks(), &mut *self.tiers.pool);
        for (block, &outcome) in answers {
            let (node, DiskKey { hash, group }) = (block.node, block.key);
            let lasts = |lowest| writes.turnover.is_shorter_than(block.value - lowest);
            if outcome == DiskOutcome::Present
                && block.index < max_blocks
                && writes.fill.lowest_value.is_none_or(lasts)
                && pool.tree().is_live_with(node, &hash)
            {
                pool.set_on_disk(Key { node, group });
            }
        }
    }

    fn are_reads_quick(&self) -> bool {
        let num_blocks = self.tiers.layout.peak_blocks(USUAL_TOKENS);
        self.state.time_to_read(num_blocks) <= QUICK_READ * self.cost.of(0, USUAL_TOKENS)
    }
}
