//! Stores to the host, which keep enough device blocks ready.
//!
//! ```text
//! wanted = reserve + what a refused request asked for + queued loads + blocks that must move
//! reserve = the blocks that a step can take * (STEPS_FOR_A_STORE + steps in flight)
//! ```
//!
//! While the host has empty blocks, every evictable block is stored. Once it is full, blocks are
//! stored only until `wanted` are ready, so the tiers overlap by no more than that. The room comes
//! first from copies of blocks that requests are using, and then from the policy's victims. It is
//! made before any store starts, or the victims would be the very blocks that are being stored.
//!
//! One store has at most `wanted` blocks, or `STORE_BLOCKS` if that is more. No block of a store is
//! ready before all are, so a longer one would hold up the steps that wait for its first blocks.
//!
//! A store does not pin its source, or a stalled one would take the device's blocks from everyone.
//! If the source is reused before the store ends, the result is thrown away.

use super::state::Tiers;
use super::transfers::Transfer;
use crate::config::Tier;
use crate::ids::BlockId;
use crate::pool::List;

/// The reserve is at most this part of the device. It is memory that the tiers spend twice.
const RESERVE_DIVISOR: usize = 8;
/// A store starts after its own step, and is reported with the next one's answer.
const STEPS_FOR_A_STORE: usize = 2;
const STORE_BLOCKS: usize = 1024;

impl Tiers<'_> {
    pub(super) fn start_stores(&mut self) -> Option<Transfer> {
        self.make_room();
        let (mut copies, most) = (Vec::new(), self.num_wanted().max(STORE_BLOCKS));
        while let Some(block) = self.oldest_unstored()
            && self.num_empty() > 0
            && copies.len() < most
        {
            let keys = self.pool.blocks().keys(block).expect("it is evictable");
            if self.pool.tree().has_copies(keys.longest()) {
                self.pool.unpublish(block);
            } else {
                copies.push(self.pool.start_store(block, Tier::Host));
            }
        }
        (!copies.is_empty()).then(|| self.state.transfers.start(self.layout, None, copies))
    }

    /// Whether a block is to be stored now.
    pub(super) fn is_store_due(&self) -> bool {
        self.num_due() > 0 || (self.num_empty() > 0 && self.oldest_unstored().is_some())
    }

    /// Evicts until the host has, or is about to have, an empty block for each that is due.
    fn make_room(&mut self) {
        let num_copying = self.state.transfers.stores().count();
        // A store whose source is no longer evictable ends as an empty block or as a spare copy.
        while self.num_empty() + num_copying - self.len(List::Storing) < self.num_due() {
            if !self.pool.drop_spare_copy() {
                self.evict_for_room();
            }
        }
    }

    /// Tries to have this many empty blocks on the host for the disk, and returns how many it has.
    /// Copies that keep more blocks ready than are wanted go before any prefix does.
    pub(super) fn empty_on_host(&mut self, count: usize) -> usize {
        while self.num_empty() < count && self.pool.drop_spare_copy() {}
        let surplus = self.pool.num_ready().saturating_sub(self.num_wanted());
        (self.pool).drop_latest_copies(surplus.min(count.saturating_sub(self.num_empty())));
        while self.num_empty() < count
            && self.pool.blocks().usage_of(Tier::Host).evictable + self.len(List::Stored) > 0
        {
            self.evict_for_room();
        }
        self.num_empty()
    }

    fn evict_for_room(&mut self) {
        let num_draining = self.pool.blocks().num_cached_draining();
        self.pool.evict_for_room();
        let num_gone = num_draining - self.pool.blocks().num_cached_draining();
        self.step.num_unmoved = self.step.num_unmoved.saturating_sub(num_gone);
    }

    /// The number of blocks to store even if the host is full.
    fn num_due(&self) -> usize {
        let num_safe = self.pool.num_ready() + self.len(List::Storing);
        let num_short = match self.state.is_flushing {
            true => usize::MAX,
            false => self.num_wanted().saturating_sub(num_safe),
        };
        num_short.min(self.len(List::Unstored))
    }

    fn num_wanted(&self) -> usize {
        let usage = self.pool.blocks().usage();
        let reserve = self.state.step_blocks * (STEPS_FOR_A_STORE + self.state.steps_in_flight);
        let reserve = reserve.min((usage.in_use + usage.free()) / RESERVE_DIVISOR);
        let for_requests = self.step.num_awaited.max(self.state.loads.num_queued());
        reserve + for_requests + self.step.num_unmoved
    }

    fn oldest_unstored(&self) -> Option<BlockId> {
        self.pool.copies()?.oldest(List::Unstored)
    }

    fn len(&self, list: List) -> usize {
        self.pool.copies().map_or(0, |copies| copies.len(list))
    }

    fn num_empty(&self) -> usize {
        self.pool.blocks().usage_of(Tier::Host).empty
    }
}
