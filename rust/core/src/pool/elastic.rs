//! How blocks leave the extents that an elastic pool gives away.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;

use super::Pool;
use crate::history::Loss;
use crate::ids::BlockId;

impl Pool {
    pub fn start_draining(&mut self, ranges: &[Range<BlockId>]) {
        self.blocks.start_draining(ranges);
    }

    pub fn mark_mapped(&mut self, blocks: Range<BlockId>) {
        self.blocks.mark_mapped(blocks);
    }

    /// Gives up one of the device's cached blocks: the least valued, or with tiers one that has
    /// a copy. Returns false if there is none, or none until more have been stored.
    pub fn give_away_one(&mut self) -> bool {
        let usage = self.blocks.usage();
        if usage.evictable + self.blocks.num_cached_draining() == 0
            || self.require_ready(usage.empty + 1).is_err()
        {
            return false;
        }
        if self.copies.is_some() {
            self.evict_from_device();
        } else {
            let victim = self.choose_victim();
            self.lose(victim, Loss::GivenAway);
        }
        true
    }

    /// Gives up this very block, which is evictable. If no tier has it yet, it is stored next.
    pub fn give_away(&mut self, block: BlockId) {
        match &self.copies {
            None => self.lose(block, Loss::GivenAway),
            Some(copies) if copies.is_stalled || copies.is_stored(block) => {
                self.leave_device(block)
            }
            Some(_) => self.copies_mut().hasten(block),
        }
    }

    /// Moves a block to an empty one, which it returns. The caller points its tables there.
    pub fn move_block(&mut self, source: BlockId) -> BlockId {
        let destination = self.blocks.alloc();
        if let Some(copies) = &mut self.copies {
            copies.replace(source, destination);
        }
        self.transfer(source, destination);
        self.moves.insert(destination, source);
        destination
    }

    /// The source of each block that has moved since the last call, by its destination.
    pub fn take_moves(&mut self) -> BTreeMap<BlockId, BlockId> {
        mem::take(&mut self.moves)
    }
}
