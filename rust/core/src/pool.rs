//! The block allocator, and the life of a block's hash.
//!
//! ```text
//!        take             publish              put
//! Free ───────▶ Private ──────────▶ Published ─────▶ Idle
//!  ▲               │    ◀──────────           ◀─────  │
//!  │               │     unpublish            retain  │
//!  └──── release ──┴──────────────────────────────────┘
//! ```
//!
//! A block's keys are part of its state, and [`Pool::release`] is the only way back to `Free`.
//! So a block that returns to the allocator has no hash.

use std::mem;

use crate::error::ensure;
use crate::tree::{Key, Keys, NodeId, PrefixTree};
use crate::{BlockId, EvictionPolicy, Layout, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Slot {
    Null,
    Free,
    /// Held by requests, and hidden from lookups.
    Private {
        refs: u32,
    },
    /// Held by requests, and in the tree.
    Published {
        refs: u32,
        keys: Keys,
    },
    /// In the tree until it is hit or evicted.
    Idle {
        keys: Keys,
    },
}

impl Slot {
    fn refs(self) -> u32 {
        match self {
            Self::Private { refs } | Self::Published { refs, .. } => refs,
            Self::Null | Self::Free | Self::Idle { .. } => 0,
        }
    }

    fn keys(self) -> Option<Keys> {
        match self {
            Self::Published { keys, .. } | Self::Idle { keys } => Some(keys),
            Self::Null | Self::Free | Self::Private { .. } => None,
        }
    }
}

pub struct Pool {
    slots: Vec<Slot>,
    /// A stack: the block freed last is the likeliest to be in the device's caches.
    free: Vec<BlockId>,
    num_idle: usize,
    policy: Box<dyn EvictionPolicy>,
    pub tree: PrefixTree,
}

impl Pool {
    pub fn new(layout: &Layout, policy: Box<dyn EvictionPolicy>) -> Self {
        let mut slots = vec![Slot::Free; layout.num_blocks];
        slots[0] = Slot::Null;
        Self {
            slots,
            free: (1..layout.num_blocks as BlockId).rev().collect(),
            num_idle: 0,
            policy,
            tree: PrefixTree::new(layout),
        }
    }

    /// How many times [`Pool::take`] can be called.
    pub fn num_available(&self) -> usize {
        self.free.len() + self.num_idle
    }

    pub fn num_idle(&self) -> usize {
        self.num_idle
    }

    pub fn refs(&self, block: BlockId) -> u32 {
        self.slots[block as usize].refs()
    }

    pub fn is_published(&self, block: BlockId) -> bool {
        self.keys(block).is_some()
    }

    pub fn keys(&self, block: BlockId) -> Option<Keys> {
        self.slots[block as usize].keys()
    }

    /// Hands out a block with one reference. Evicts only when no block is free.
    #[inline(always)]
    pub fn take(&mut self) -> BlockId {
        if self.free.is_empty() {
            self.evict_victim();
        }
        let block = self.free.pop().expect("an eviction frees a block");
        self.slots[block as usize] = Slot::Private { refs: 1 };
        block
    }

    /// Adds a reference to a block that is held or cached.
    pub fn retain(&mut self, block: BlockId) {
        let slot = &mut self.slots[block as usize];
        match *slot {
            Slot::Private { ref mut refs } | Slot::Published { ref mut refs, .. } => *refs += 1,
            Slot::Idle { keys } => {
                *slot = Slot::Published { refs: 1, keys };
                self.policy.remove(block);
                self.num_idle -= 1;
            }
            other => unreachable!("block {block} is to be shared, yet {other:?}"),
        }
    }

    /// Drops a reference. After the last one a published block stays cached.
    #[inline(always)]
    pub fn put(&mut self, block: BlockId) {
        let slot = &mut self.slots[block as usize];
        match *slot {
            Slot::Private { refs: 1 } => self.release(block),
            Slot::Published { refs: 1, keys } => {
                *slot = Slot::Idle { keys };
                self.policy.insert(block);
                self.num_idle += 1;
            }
            Slot::Private { ref mut refs } | Slot::Published { ref mut refs, .. } => *refs -= 1,
            Slot::Null => {}
            other => unreachable!("block {block} is in a table, yet {other:?}"),
        }
    }

    /// Adds keys to a block that is held.
    #[inline]
    pub fn publish(&mut self, block: BlockId, added: Keys) {
        let slot = &mut self.slots[block as usize];
        let (refs, old) = (slot.refs(), slot.keys());
        assert!(refs > 0, "block {block} is to be published, yet {slot:?}");
        let keys = old.map_or(added, |old| old.and(added));
        *slot = Slot::Published { refs, keys };
        self.tree.rekey(block, old, Some(keys));
    }

    /// Lets `to` be found in place of `from`. Both are held.
    pub fn move_keys(&mut self, from: BlockId, to: BlockId) {
        if let Some(keys) = self.keys(from) {
            self.publish(to, keys);
            self.unpublish(from);
        }
    }

    /// Tells the policy that the block with this key, if it is idle, will hardly be hit again.
    pub fn demote(&mut self, key: Key) {
        if let Some(block) = self.tree.block(key).filter(|&block| self.refs(block) == 0) {
            self.policy.demote(block);
        }
    }

    /// Hides a block from lookups. Requests that hold it keep it.
    pub fn unpublish(&mut self, block: BlockId) {
        let slot = &mut self.slots[block as usize];
        match *slot {
            Slot::Published { refs, keys } => {
                *slot = Slot::Private { refs };
                self.tree.rekey(block, Some(keys), None);
            }
            Slot::Idle { .. } => self.release(block),
            Slot::Null | Slot::Free | Slot::Private { .. } => {}
        }
    }

    pub fn evict_all_idle(&mut self) {
        while self.num_idle > 0 {
            self.evict_victim();
        }
    }

    #[inline(never)]
    fn evict_victim(&mut self) {
        let victim = self.policy.victim().expect("a block is idle");
        assert_eq!(self.refs(victim), 0, "the policy chose a block in use");
        self.release(victim);
    }

    /// The one way back to the allocator.
    #[inline(always)]
    fn release(&mut self, block: BlockId) {
        match mem::replace(&mut self.slots[block as usize], Slot::Free) {
            Slot::Private { refs: 1 } => {}
            Slot::Idle { keys } => {
                self.tree.rekey(block, Some(keys), None);
                self.policy.remove(block);
                self.num_idle -= 1;
            }
            other => unreachable!("block {block} is to be released, yet {other:?}"),
        }
        self.free.push(block);
    }

    /// Checks the pool against the requests' tables: every block that they hold, and their pins.
    pub fn check_integrity(
        &self,
        held: impl Iterator<Item = BlockId>,
        pins: &[NodeId],
    ) -> Result<()> {
        let mut refs = vec![0; self.slots.len()];
        held.for_each(|block| refs[block as usize] += 1);
        let mut keys = vec![None; self.slots.len()];
        for (block, found) in self.tree.check_integrity(pins)? {
            let known: &mut Option<Keys> = &mut keys[block as usize];
            let both = known.map_or(found, |known| known.and(found));
            ensure!(
                known.is_none_or(|known| found.and(known) == both),
                Corrupt,
                "block {block} is in the tree twice"
            );
            *known = Some(both);
        }
        for (block, slot) in self.slots.iter().enumerate() {
            let (refs, key) = (refs[block], keys[block]);
            ensure!(
                (slot.refs(), slot.keys()) == (refs, key),
                Corrupt,
                "block {block} is {slot:?}, but {refs} tables hold it and the tree has {key:?}"
            );
        }

        let lists_exactly = |mut listed: Vec<BlockId>, wanted: fn(&Slot) -> bool| {
            listed.sort_unstable();
            let blocks = (0..).zip(&self.slots).filter(|(_, slot)| wanted(slot));
            blocks.map(|(block, _)| block).eq(listed)
        };
        let idle = self.policy.blocks();
        ensure!(
            idle.len() == self.num_idle
                && lists_exactly(idle, |slot| matches!(slot, Slot::Idle { .. })),
            Corrupt,
            "the eviction policy's blocks are not the idle blocks"
        );
        ensure!(
            lists_exactly(self.free.clone(), |slot| *slot == Slot::Free),
            Corrupt,
            "the free list's blocks are not the free blocks"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Lru;
    use crate::tree::ROOT;

    /// What the check says of a pool with block 1 idle and block 2 held, after `damage`.
    fn verdict(damage: impl FnOnce(&mut Pool)) -> String {
        let mut pool = Pool::new(&Layout::dense(4, 1).unwrap(), Box::new(Lru::new(4)));
        let (idle, held) = (pool.take(), pool.take());
        let node = pool.tree.descend(ROOT, &[1; 32]);
        pool.publish(idle, Keys::one(Key { node, group: 0 }, false));
        pool.put(idle);
        assert_eq!(pool.check_integrity([held].into_iter(), &[]), Ok(()));
        damage(&mut pool);
        let result = pool.check_integrity([held].into_iter(), &[]);
        result.unwrap_err().to_string()
    }

    #[test]
    fn the_check_names_each_kind_of_damage() {
        let stale_hash = verdict(|pool| pool.slots[1] = Slot::Free);
        assert!(stale_hash.contains("block 1 is Free, but 0 tables hold it and the tree has Some"));
        assert!(verdict(|pool| pool.put(2)).contains("block 2 is Free, but 1 tables hold it"));
        assert!(verdict(|pool| pool.retain(1)).contains("but 0 tables hold it"));
        assert!(verdict(|pool| pool.free.push(3)).contains("free list"));
        assert!(verdict(|pool| pool.free.clear()).contains("free list"));
        assert!(verdict(|pool| pool.tree.move_pin(ROOT, 1)).contains("pins"));
        assert!(verdict(|pool| _ = pool.tree.descend(ROOT, &[2; 32])).contains("leaked"));
    }
}
