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
//! elastic pool, an empty block can also become `Unmapped`, and then empty again. Each tier's
//! blocks have the same states, and a stack of their own.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use hashbrown::HashMap;

use crate::config::{Tier, TierIds};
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

/// Where a block lies, which decides where it goes once it is empty.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Place {
    Device,
    /// In an extent that is not mapped, or is about to be unmapped.
    Draining,
    Tier(Tier),
}

impl Place {
    #[inline(always)]
    fn index(self) -> usize {
        match self {
            Self::Device => 0,
            Self::Draining => 1,
            Self::Tier(tier) => 2 + tier as usize,
        }
    }
}

/// How many of the device's or a tier's blocks are in each state. The null block is in none.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Usage {
    /// Blocks that a request, a connector or a step holds a reference to.
    pub in_use: usize,
    /// Free blocks that lookups can still find.
    pub evictable: usize,
    /// Free blocks with no hash, which can be allocated with no eviction.
    pub empty: usize,
    /// Blocks of an elastic pool that have no memory, or are free and about to lose it.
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
    /// Each block's place. A fixed pool with no tier has no entries.
    places: Vec<Place>,
    num_device_blocks: usize,
    tiers: TierIds,
    /// The device's empty blocks. The latest is used first, since it is likeliest to be in the
    /// device's caches.
    empty: VecDeque<BlockId>,
    empty_in_tier: [Vec<BlockId>; Tier::ALL.len()],
    /// How often each tier's block has its contents pinned. An empty one is then on no stack.
    pinned: HashMap<BlockId, u32>,
    /// The number of evictable blocks in each place.
    num_evictable: [usize; 2 + Tier::ALL.len()],
    num_unmapped: usize,
}

impl Blocks {
    pub fn new(tiers: TierIds) -> Self {
        let Range { start, end } = tiers.all();
        let mut slots = vec![Slot::Empty; end as usize];
        slots[0] = Slot::Null;
        let place = |block| tiers.tier_of(block).map_or(Place::Device, Place::Tier);
        Self {
            slots,
            places: (0..if start < end { end } else { 0 }).map(place).collect(),
            num_device_blocks: start as usize,
            tiers,
            empty: (1..start).rev().collect(),
            empty_in_tier: Tier::ALL.map(|tier| tiers.of(tier).rev().collect()),
            pinned: HashMap::new(),
            num_evictable: [0; 2 + Tier::ALL.len()],
            num_unmapped: 0,
        }
    }

    /// The device's usage.
    #[inline]
    pub fn usage(&self) -> Usage {
        let (empty, evictable) = (self.empty.len(), self.num_evictable[Place::Device.index()]);
        let unmapped = self.num_unmapped + self.num_cached_draining();
        Usage {
            in_use: self.num_device_blocks - 1 - empty - evictable - unmapped,
            evictable,
            empty,
            unmapped,
        }
    }

    /// A tier's usage. A copy of a block that the device has counts as in use.
    pub fn usage_of(&self, tier: Tier) -> Usage {
        let empty = self.empty_in_tier[tier as usize].len();
        let evictable = self.num_evictable[Place::Tier(tier).index()];
        Usage {
            in_use: self.tiers.of(tier).len() - empty - evictable,
            evictable,
            empty,
            unmapped: 0,
        }
    }

    /// The blocks of the device and the tiers, with the null block.
    pub fn ids(&self) -> Range<BlockId> {
        0..self.slots.len() as BlockId
    }

    /// The number of evictable blocks, wherever they lie.
    pub fn num_cached(&self) -> usize {
        self.num_evictable.iter().sum()
    }

    /// The number of evictable blocks in draining extents. To evict one frees no room.
    #[inline]
    pub fn num_cached_draining(&self) -> usize {
        self.num_evictable[Place::Draining.index()]
    }

    /// Checks a block id that comes from the engine, which knows only the device's.
    pub fn checked_id(&self, id: usize) -> Result<BlockId> {
        match self.num_device_blocks {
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
        self.place(block) == Place::Draining
    }

    #[inline]
    pub fn is_on_device(&self, block: BlockId) -> bool {
        (block as usize) < self.num_device_blocks
    }

    pub fn tier_of(&self, block: BlockId) -> Option<Tier> {
        self.tiers.tier_of(block)
    }

    pub fn num_in_use_among(&self, blocks: Range<BlockId>) -> usize {
        blocks.filter(|&block| self.refs(block) > 0).count()
    }

    pub fn num_evictable_among(&self, blocks: Range<BlockId>) -> usize {
        blocks.filter(|&block| self.is_evictable(block)).count()
    }

    /// Gives the device's next empty block its first reference. There must be one.
    #[inline(always)]
    pub fn alloc(&mut self) -> BlockId {
        let block = self.empty.pop_back().expect("a block is empty");
        self.slots[block as usize] = Slot::Private { refs: 1 };
        block
    }

    /// Gives a tier's next empty block its first reference. There must be one.
    pub fn alloc_in(&mut self, tier: Tier) -> BlockId {
        let block = (self.empty_in_tier[tier as usize].pop()).expect("a block is empty");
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
                self.num_evictable[self.place(block).index()] -= 1;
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
                self.num_evictable[self.place(block).index()] += 1;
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
        self.num_evictable[self.place(block).index()] -= 1;
        self.recycle(block).expect("an evictable block has keys")
    }

    /// Gives the references and keys of `from` to `to`, which has just been allocated, and returns
    /// `from` to the allocator.
    pub fn transfer(&mut self, from: BlockId, to: BlockId) {
        let is_new = self.slots[to as usize] == Slot::Private { refs: 1 };
        assert!(is_new, "block {to} is not new");
        self.slots[to as usize] = self.slots[from as usize];
        if self.is_evictable(to) {
            self.num_evictable[self.place(from).index()] -= 1;
            self.num_evictable[self.place(to).index()] += 1;
        }
        self.recycle(from);
    }

    /// Returns a block to the allocator. A block that has been used has no other way back.
    #[inline(always)]
    fn recycle(&mut self, block: BlockId) -> Option<Keys> {
        let old = mem::replace(&mut self.slots[block as usize], Slot::Empty);
        match self.place(block) {
            Place::Device => self.empty.push_back(block),
            Place::Draining => self.mark_unmapped(block),
            Place::Tier(tier) => self.stack_in(tier, block),
        }
        old.keys()
    }

    #[inline(never)]
    fn stack_in(&mut self, tier: Tier, block: BlockId) {
        if !self.is_pinned(block) {
            self.empty_in_tier[tier as usize].push(block);
        }
    }

    /// Keeps a tier's block from being allocated again, whatever else becomes of it.
    pub fn pin_contents(&mut self, block: BlockId) {
        *self.pinned.entry(block).or_default() += 1;
    }

    pub fn unpin_contents(&mut self, block: BlockId) {
        match self.pinned.remove(&block).expect("the block is pinned") {
            1 if self.is_empty(block) => {
                self.stack_in(self.tier_of(block).expect("it is in a tier"), block)
            }
            1 => {}
            count => _ = self.pinned.insert(block, count - 1),
        }
    }

    pub fn is_pinned(&self, block: BlockId) -> bool {
        self.pinned.contains_key(&block)
    }

    fn mark_unmapped(&mut self, block: BlockId) {
        self.slots[block as usize] = Slot::Unmapped;
        self.num_unmapped += 1;
    }

    /// Stops allocating these blocks. Those that are cached or in use stay so for now.
    pub fn start_draining(&mut self, ranges: &[Range<BlockId>]) {
        self.places.resize(self.slots.len(), Place::Device);
        for block in ranges.iter().cloned().flatten() {
            self.set_place(block, Place::Draining);
            if self.is_empty(block) {
                self.mark_unmapped(block);
            }
        }
        (self.empty).retain(|&block| self.places[block as usize] == Place::Device);
    }

    /// Allocates these blocks again, but only after all that are empty now.
    pub fn mark_mapped(&mut self, blocks: Range<BlockId>) {
        for block in blocks {
            self.set_place(block, Place::Device);
            if self.is_unmapped(block) {
                self.slots[block as usize] = Slot::Empty;
                self.num_unmapped -= 1;
                self.empty.push_front(block);
            }
        }
    }

    #[inline(always)]
    fn place(&self, block: BlockId) -> Place {
        *self.places.get(block as usize).unwrap_or(&Place::Device)
    }

    fn set_place(&mut self, block: BlockId, place: Place) {
        let old = mem::replace(&mut self.places[block as usize], place);
        if self.is_evictable(block) {
            self.num_evictable[old.index()] -= 1;
            self.num_evictable[place.index()] += 1;
        }
    }

    /// Checks each block against the references and keys that others count for it.
    pub fn check_integrity(&self, refs: &[u32], keys: &[Option<Keys>]) -> Result<()> {
        let (mut empty, mut num_evictable, mut num_unmapped) =
            (Vec::new(), [0; 2 + Tier::ALL.len()], 0);
        for (block, &slot) in (0..).zip(&self.slots) {
            let (refs, keys) = (refs[block as usize], keys[block as usize]);
            ensure!(
                (slot.refs(), slot.keys()) == (refs, keys),
                Corrupt,
                "block {block} is {slot:?}, but it has {refs} references and the tree has {keys:?}"
            );
            ensure!(
                refs > 0 || keys.is_some() || self.is_draining(block) == (slot == Slot::Unmapped),
                Corrupt,
                "block {block} is {slot:?}, which does not suit its extent"
            );
            empty.extend((self.is_empty(block) && !self.is_pinned(block)).then_some(block));
            num_evictable[self.place(block).index()] += usize::from(self.is_evictable(block));
            num_unmapped += usize::from(self.is_unmapped(block));
        }
        let mut stacked = self.empty_in_tier.concat();
        stacked.extend(&self.empty);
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
            |blocks| blocks.empty.push_back(3),
            |blocks| blocks.empty.clear(),
            |blocks| blocks.num_evictable[0] += 1,
        ];
        for damage in damages {
            let mut blocks = Blocks::new(TierIds::new(4));
            assert_eq!(blocks.check_integrity(&[0; 4], &[None; 4]), Ok(()));
            damage(&mut blocks);
            let error = blocks.check_integrity(&[0; 4], &[None; 4]).unwrap_err();
            assert!(error.to_string().contains("stack of empty blocks"));
        }
    }
}
