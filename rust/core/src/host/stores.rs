//! Stores, which keep enough device blocks ready.
//!
//! ```text
//! wanted = reserve + what a refused request asked for + queued loads + blocks that must move
//! ```
//!
//! While the host has empty blocks, every evictable block is stored. Once it is full, blocks are
//! stored only until `wanted` are ready, so the tiers overlap by no more than that. The room comes
//! first from copies of blocks that requests are using, and then from the policy's victims.
//!
//! A store does not pin its source, or a stalled one would take the device's blocks from everyone.
//! If the source is reused before the store ends, the result is thrown away.

use super::copies::List;
use super::state::{Host, Transfer};
use crate::ids::BlockId;

/// The reserve is at most this part of the device. It is memory that the tiers spend twice.
const RESERVE_DIVISOR: usize = 8;

impl Host<'_> {
    pub(super) fn start_stores(&mut self) -> Option<Transfer> {
        let mut copies = Vec::new();
        while let Some(block) = self.next_to_store() {
            let keys = self.store.blocks().keys(block).expect("it is evictable");
            if self.store.tree().has_copies(keys.longest()) {
                self.store.unpublish(block);
            } else if self.store.blocks().host_usage().empty > 0 {
                copies.push(self.store.start_store(block));
            } else if !self.store.drop_spare_host_copy() {
                self.store.evict_for_room();
            }
        }
        if copies.is_empty() {
            return None;
        }
        let transfer = self.state.issue(self.layout, None, &copies);
        self.state.stores.insert(transfer.number, copies);
        Some(transfer)
    }

    /// The block that has been evictable longest with no copy, if one is to be stored now.
    pub(super) fn next_to_store(&self) -> Option<BlockId> {
        let block = self.store.host()?.oldest(List::Unstored)?;
        let has_room = self.store.blocks().host_usage().empty > 0;
        let is_short = || self.store.num_ready() + self.len(List::Storing) < self.num_wanted();
        (has_room || self.state.is_flushing || is_short()).then_some(block)
    }

    fn num_wanted(&self) -> usize {
        let usage = self.store.blocks().usage();
        let reserve = (self.state.reserve).min((usage.in_use + usage.free()) / RESERVE_DIVISOR);
        let for_requests = self.step.num_awaited.max(self.state.loads.num_queued());
        reserve + for_requests + self.step.num_unmoved
    }
}
