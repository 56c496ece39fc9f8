//! The blocks that a KV connector is copying, which must stay as they are.
//!
//! A connector either pins them, or the engine says which they are. Pins are counted apart from
//! requests' references, so a connector can free only what it pinned.

use hashbrown::{HashMap, HashSet};

use crate::error::{Result, ensure};
use crate::ids::{BlockId, NULL_BLOCK};
use crate::pool::Pool;

#[derive(Default)]
pub struct Pins {
    /// How often each block is pinned. A pinned block has one reference for all its pins.
    counts: HashMap<BlockId, usize>,
    /// The blocks that are copied without a pin, if the engine has a connector that does so.
    pub being_copied: Option<HashSet<BlockId>>,
}

impl Pins {
    pub fn contains(&self, block: BlockId) -> bool {
        self.counts.contains_key(&block)
    }

    /// Whether a transfer may be using this block, so that no row may give it up for another.
    pub fn is_in_transfer(&self, block: BlockId) -> bool {
        self.contains(block) || (self.being_copied.iter()).any(|blocks| blocks.contains(&block))
    }

    pub fn blocks(&self) -> impl Iterator<Item = BlockId> {
        self.counts.keys().copied()
    }

    pub fn pin(&mut self, pool: &mut Pool, ids: &[usize]) -> Result<()> {
        let blocks = without_null_blocks(pool, ids)?;
        for &block in &blocks {
            ensure!(
                !pool.blocks().is_unmapped(block),
                InvalidArgument,
                "block {block} cannot be pinned: its memory has been given back"
            );
        }
        for block in blocks {
            let count = self.counts.entry(block).or_default();
            *count += 1;
            if *count == 1 {
                pool.incref_even_if_empty(block);
            }
        }
        Ok(())
    }

    pub fn unpin(&mut self, pool: &mut Pool, ids: &[usize]) -> Result<()> {
        let mut blocks = without_null_blocks(pool, ids)?;
        let mut counts = HashMap::<_, usize>::new();
        for &block in &blocks {
            let count = counts.entry(block).or_default();
            *count += 1;
            ensure!(
                self.counts
                    .get(&block)
                    .is_some_and(|pinned| pinned >= count),
                InvalidArgument,
                "block {block} is freed more often than it was pinned"
            );
        }
        blocks.retain(|block| {
            let count = self.counts.get_mut(block).expect("it was counted");
            *count -= 1;
            *count == 0 && self.counts.remove(block).is_some()
        });
        pool.decref_unpinned(blocks);
        Ok(())
    }
}

fn without_null_blocks(pool: &Pool, ids: &[usize]) -> Result<Vec<BlockId>> {
    let real = ids.iter().filter(|&&id| id != NULL_BLOCK as usize);
    real.map(|&id| pool.blocks().checked_id(id)).collect()
}
