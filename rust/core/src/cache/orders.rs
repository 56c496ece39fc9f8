//! What the worker must do to blocks before it runs a step: first zero some, then copy some.

use std::mem;

use super::{Cache, checkpoints};
use crate::{BlockId, Detached, NULL_BLOCK, Result};

#[derive(Default)]
pub(super) struct Orders {
    pub to_zero: Vec<BlockId>,
    /// Source and destination. Each pair holds a reference to both.
    pub copies: Vec<(BlockId, BlockId)>,
    pub checkpoints: Vec<checkpoints::Order>,
}

/// Copies for the worker to make.
#[derive(Debug)]
pub struct Copies {
    /// Source and destination.
    pub pairs: Vec<(BlockId, BlockId)>,
    /// Keeps both from being handed out. [`Cache::release`] it once nothing can overtake the copy.
    pub hold: Detached,
}

impl Cache {
    /// The blocks to zero since the last call.
    pub fn take_blocks_to_zero(&mut self) -> Vec<BlockId> {
        mem::take(&mut self.orders.to_zero)
    }

    /// Has the request's blocks from `position` on zeroed after all, because their load failed.
    pub fn zero_from(&mut self, request: &str, position: usize) -> Result<()> {
        let table = &self.tables[self.tables.require(request)?];
        for (group, row) in self.layout.groups.iter().zip(&table.rows) {
            if group.is_zeroed {
                let blocks = row.blocks.iter().skip(group.blocks_for(position));
                (self.orders.to_zero).extend(blocks.filter(|&&block| block != NULL_BLOCK));
            }
        }
        Ok(())
    }

    /// The copies to make since the last call, if any.
    pub fn take_copies(&mut self) -> Option<Copies> {
        if self.orders.copies.is_empty() {
            return None;
        }
        let pairs = mem::take(&mut self.orders.copies);
        let blocks = pairs.iter().rev().flat_map(|&(from, to)| [to, from]);
        let hold = self.tables.hold(blocks);
        Some(Copies { pairs, hold })
    }
}
