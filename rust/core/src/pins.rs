//! A KV connector's pins, which keep blocks still while it copies them.
//!
//! They are counted apart from requests' references, so a connector can free only what it pinned.

use hashbrown::HashMap;

use crate::error::{Result, ensure};
use crate::ids::{BlockId, NULL_BLOCK};
use crate::store::Store;

/// How often each block is pinned. A pinned block has one reference for all its pins.
#[derive(Default)]
pub struct Pins(HashMap<BlockId, usize>);

impl Pins {
    pub fn contains(&self, block: BlockId) -> bool {
        self.0.contains_key(&block)
    }

    pub fn blocks(&self) -> impl Iterator<Item = BlockId> {
        self.0.keys().copied()
    }

    pub fn pin(&mut self, store: &mut Store, ids: &[usize]) -> Result<()> {
        let blocks = without_null_blocks(store, ids)?;
        for &block in &blocks {
            ensure!(
                !store.blocks().is_unmapped(block),
                InvalidArgument,
                "block {block} cannot be pinned: its memory has been given back"
            );
        }
        for block in blocks {
            let count = self.0.entry(block).or_default();
            *count += 1;
            if *count == 1 {
                store.incref_even_if_empty(block);
            }
        }
        Ok(())
    }

    pub fn unpin(&mut self, store: &mut Store, ids: &[usize]) -> Result<()> {
        let mut blocks = without_null_blocks(store, ids)?;
        let mut counts = HashMap::<_, usize>::new();
        for &block in &blocks {
            let count = counts.entry(block).or_default();
            *count += 1;
            ensure!(
                self.0.get(&block).is_some_and(|pinned| pinned >= count),
                InvalidArgument,
                "block {block} is freed more often than it was pinned"
            );
        }
        blocks.retain(|block| {
            let count = self.0.get_mut(block).expect("it was counted");
            *count -= 1;
            *count == 0 && self.0.remove(block).is_some()
        });
        store.decref_unpinned(blocks);
        Ok(())
    }
}

fn without_null_blocks(store: &Store, ids: &[usize]) -> Result<Vec<BlockId>> {
    let real = ids.iter().filter(|&&id| id != NULL_BLOCK as usize);
    real.map(|&id| store.blocks().checked_id(id)).collect()
}
