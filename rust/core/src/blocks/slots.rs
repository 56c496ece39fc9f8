//! The block allocator: a reference count for each block, and a stack of the empty ones.
//!
//! ```text
//!         alloc              publish               decref
//! Empty ────────▶ Private ────────────▶ Published ────────▶ Evictable
//!   ▲                │    ◀────────────           ◀────────     │
//!   │                │      unpublish               incref      │
//!   └──── recycle ───┴──────────────────────────────────────────┘
//! ```
//!
//! A block's keys are a part of its state, `Empty` has no field for them, and `recycle` is the only
//! way out of the states that have. So a block that returns to the allocator has no hash. In an
//! elastic pool, an empty block can also become `Unmapped`, and then empty again.

use std::cmp::Reverse;
use std::mem;
use std::ops::Range;

use crate::error::{Error, Result, ensure};
use crate::ids::{BlockId, Keys};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Slot {
    Null,
    Empty,
    /// A block of an elastic pool that has no memory, or is about to lose it.
    Unmapped,
    /// A block in use that lookups cannot find.
    Private {
        refs: u32,
    },
    /// A block in use that lookups can find.
    Published {
        refs: u32,
        keys: Keys,
    },
    /// A free block that lookups can find until it is evicted.
    Evictable {
        keys: Keys,
    },
}

impl Slot {
    fn refs(self) -> u32 {
        match self {
            Self::Private { refs } | Self::Published { refs, .. } => refs,
            Self::Null | Self::Empty | Self::Unmapped | Self::Evictable { .. } => 0,
        }
    }

    fn keys(self) -> Option<Keys> {
        match self {
            Self::Published { keys, .. } | Self::Evictable { keys } => Some(keys),
            Self::Null | Self::Empty | Self::Unmapped | Self::Private { .. } => None,
        }
    }
}

/// How many of a pool's blocks are in each state. The null block is in none.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Usage {
    /// Blocks that a request, a connector or a step holds a reference to.
    pub in_use: usize,
    /// Free blocks that lookups can still find.
    pub evictable: usize,
    /// Free blocks with no hash, which can be allocated with no eviction.
    pub empty: usize,
    /// Blocks of an elastic pool that have no memory.
    pub unmapped: usize,
}

impl Usage {
    /// How many blocks can be allocated.
    pub fn free(self) -> usize {
        self.empty + self.evictable
    }
}

pub struct Blocks {
    slots: Vec<Slot>,
    /// The empty blocks. It is a stack, since the latest is likeliest to be in the device's caches.
    empty: Vec<BlockId>,
    num_evictable: usize,
    /// For each block, whether it becomes `Unmapped` once it is free. A fixed pool has no entries.
    is_draining: Vec<bool>,
    num_unmapped: usize,
}

impl Blocks {
    pub fn new(num_blocks: usize) -> Self {
        let mut slots = vec![Slot::Empty; num_blocks];
        slots[0] = Slot::Null;
        Self {
            slots,
            empty: (1..num_blocks as BlockId).rev().collect(),
            num_evictable: 0,
            is_draining: Vec::new(),
            num_unmapped: 0,
        }
    }

    #[inline]
    pub fn usage(&self) -> Usage {
        let (empty, evictable) = (self.empty.len(), self.num_evictable);
        Usage {
            in_use: self.slots.len() - 1 - empty - evictable - self.num_unmapped,
            evictable,
            empty,
            unmapped: self.num_unmapped,
        }
    }

    /// Checks a block id that comes from the engine.
    pub fn checked_id(&self, id: usize) -> Result<BlockId> {
        match self.slots.len() {
            num_blocks if id >= num_blocks => Err(Error::BlockOutOfRange { id, num_blocks }),
            _ => Ok(id as BlockId),
        }
    }

    pub fn refs(&self, block: BlockId) -> u32 {
        self.slots[block as usize].refs()
    }

    pub fn keys(&self, block: BlockId) -> Option<Keys> {
        self.slots[block as usize].keys()
    }

    pub fn is_published(&self, block: BlockId) -> bool {
        self.keys(block).is_some()
    }

    pub fn is_evictable(&self, block: BlockId) -> bool {
        matches!(self.slots[block as usize], Slot::Evictable { .. })
    }

    pub fn is_empty(&self, block: BlockId) -> bool {
        self.slots[block as usize] == Slot::Empty
    }

    pub fn is_unmapped(&self, block: BlockId) -> bool {
        self.slots[block as usize] == Slot::Unmapped
    }

    #[inline]
    pub fn is_draining(&self, block: BlockId) -> bool {
        self.is_draining.get(block as usize) == Some(&true)
    }

    pub fn num_in_use_among(&self, blocks: Range<BlockId>) -> usize {
        blocks.filter(|&block| self.refs(block) > 0).count()
    }

    /// Gives the next empty block its first reference. There must be one.
    #[inline(always)]
    pub fn alloc(&mut self) -> BlockId {
        let block = self.empty.pop().expect("a block is empty");
        self.slots[block as usize] = Slot::Private { refs: 1 };
        block
    }

    /// Gives this very block, which is empty, its first reference.
    pub fn alloc_by_id(&mut self, block: BlockId) {
        let index = self.empty.iter().rposition(|&it| it == block);
        self.empty.remove(index.expect("the block is empty"));
        self.slots[block as usize] = Slot::Private { refs: 1 };
    }

    /// Adds a reference to a block that is in use or evictable. Returns whether it was evictable.
    #[inline]
    pub fn incref(&mut self, block: BlockId) -> bool {
        let slot = &mut self.slots[block as usize];
        match *slot {
            Slot::Private { ref mut refs } | Slot::Published { ref mut refs, .. } => *refs += 1,
            Slot::Evictable { keys } => {
                *slot = Slot::Published { refs: 1, keys };
                self.num_evictable -= 1;
                return true;
            }
            other => unreachable!("block {block} is to be shared, but it is {other:?}"),
        }
        false
    }

    /// Drops a reference. Returns whether the block has become evictable.
    #[inline(always)]
    pub fn decref(&mut self, block: BlockId) -> bool {
        let slot = &mut self.slots[block as usize];
        match *slot {
            Slot::Private { refs: 1 } => _ = self.recycle(block),
            Slot::Published { refs: 1, keys } => {
                *slot = Slot::Evictable { keys };
                self.num_evictable += 1;
                return true;
            }
            Slot::Private { ref mut refs } | Slot::Published { ref mut refs, .. } => *refs -= 1,
            Slot::Null => {}
            other => unreachable!("block {block} is in a table, but it is {other:?}"),
        }
        false
    }

    /// Replaces the keys of a block that is in use.
    #[inline]
    pub fn set_keys(&mut self, block: BlockId, keys: Option<Keys>) {
        let slot = &mut self.slots[block as usize];
        let refs = slot.refs();
        assert!(
            refs > 0,
            "block {block} is to change keys, but it is {slot:?}"
        );
        *slot = keys.map_or(Slot::Private { refs }, |keys| Slot::Published {
            refs,
            keys,
        });
    }

    /// Returns an evictable block to the allocator, and reports the keys that it loses.
    pub fn evict(&mut self, block: BlockId) -> Keys {
        assert!(self.is_evictable(block), "block {block} is not evictable");
        self.num_evictable -= 1;
        self.recycle(block).expect("an evictable block has keys")
    }

    /// Returns a block to the allocator. A block that has been used has no other way back.
    #[inline(always)]
    fn recycle(&mut self, block: BlockId) -> Option<Keys> {
        let old = mem::replace(&mut self.slots[block as usize], Slot::Empty);
        match self.is_draining(block) {
            true => self.mark_unmapped(block),
            false => self.empty.push(block),
        }
        old.keys()
    }

    fn mark_unmapped(&mut self, block: BlockId) {
        self.slots[block as usize] = Slot::Unmapped;
        self.num_unmapped += 1;
    }

    /// Stops allocating these blocks. Returns the evictable ones, which the caller must evict.
    pub fn start_draining(&mut self, ranges: &[Range<BlockId>]) -> Vec<BlockId> {
        self.is_draining.resize(self.slots.len(), false);
        let mut evictable = Vec::new();
        for block in ranges.iter().cloned().flatten() {
            self.is_draining[block as usize] = true;
            match self.slots[block as usize] {
                Slot::Empty => self.mark_unmapped(block),
                Slot::Evictable { .. } => evictable.push(block),
                _ => {}
            }
        }
        (self.empty).retain(|&block| !self.is_draining[block as usize]);
        evictable
    }

    /// Allocates these blocks again, but only after all that are empty now.
    pub fn mark_mapped(&mut self, blocks: Range<BlockId>) {
        let mut mapped = Vec::new();
        for block in blocks.rev() {
            self.is_draining[block as usize] = false;
            if self.is_unmapped(block) {
                self.slots[block as usize] = Slot::Empty;
                mapped.push(block);
            }
        }
        self.num_unmapped -= mapped.len();
        self.empty.splice(..0, mapped);
    }

    /// Sorts the empty blocks so that the fullest extents fill first, which leaves others unused.
    pub fn prefer_full_extents(&mut self, extent_size: usize) {
        let mut counts = vec![0; self.slots.len().div_ceil(extent_size)];
        (self.empty.iter()).for_each(|&block| counts[block as usize / extent_size] += 1);
        let rank = |&block: &BlockId| Reverse((counts[block as usize / extent_size], block));
        self.empty.sort_unstable_by_key(rank);
    }

    /// Checks each block against the references and keys that others count for it.
    pub fn check_integrity(&self, refs: &[u32], keys: &[Option<Keys>]) -> Result<()> {
        let (mut empty, mut num_evictable, mut num_unmapped) = (Vec::new(), 0, 0);
        for (block, &slot) in (0..).zip(&self.slots) {
            let (refs, keys) = (refs[block as usize], keys[block as usize]);
            ensure!(
                (slot.refs(), slot.keys()) == (refs, keys),
                Corrupt,
                "block {block} is {slot:?}, but it has {refs} references and the tree has {keys:?}"
            );
            ensure!(
                refs > 0 || self.is_draining(block) == (slot == Slot::Unmapped),
                Corrupt,
                "block {block} is {slot:?}, which does not suit its extent"
            );
            empty.extend(self.is_empty(block).then_some(block));
            num_evictable += usize::from(self.is_evictable(block));
            num_unmapped += usize::from(self.is_unmapped(block));
        }
        let mut stacked = self.empty.clone();
        stacked.sort_unstable();
        ensure!(
            (stacked, self.num_evictable, self.num_unmapped)
                == (empty, num_evictable, num_unmapped),
            Corrupt,
            "the stack of empty blocks, or a count, disagrees with the blocks' states"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_check_finds_a_damaged_stack_or_count() {
        let damages: [fn(&mut Blocks); 3] = [
            |blocks| blocks.empty.push(3),
            |blocks| blocks.empty.clear(),
            |blocks| blocks.num_evictable += 1,
        ];
        for damage in damages {
            let mut blocks = Blocks::new(4);
            assert_eq!(blocks.check_integrity(&[0; 4], &[None; 4]), Ok(()));
            damage(&mut blocks);
            let error = blocks.check_integrity(&[0; 4], &[None; 4]).unwrap_err();
            assert!(error.to_string().contains("stack of empty blocks"));
        }
    }
}
