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
//! A block's keys are part of its state, and [`Pool::release`] is the only way back to `Free`, or to
//! `Withheld` in an elastic pool.
//! So a block that returns to the allocator has no hash.

mod check;
mod guard;

use std::cmp::Reverse;
use std::mem;
use std::ops::Range;

use guard::Roles;

use crate::claims::Claims;
use crate::eviction::Policy;
use crate::history::History;
use crate::tree::{Key, Keys, PrefixTree, ROOT};
use crate::{BlockId, Eviction, Layout};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Slot {
    Null,
    Free,
    /// Blank, and closed: it has no memory, or is about to lose it.
    Withheld,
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
            Self::Null | Self::Free | Self::Withheld | Self::Idle { .. } => 0,
        }
    }

    fn keys(self) -> Option<Keys> {
        match self {
            Self::Published { keys, .. } | Self::Idle { keys } => Some(keys),
            Self::Null | Self::Free | Self::Withheld | Self::Private { .. } => None,
        }
    }
}

pub struct Pool {
    slots: Vec<Slot>,
    /// A stack: the block freed last is the likeliest to be in the device's caches.
    free: Vec<BlockId>,
    num_idle: usize,
    /// By block: whether it is withheld once no request holds it. Empty for a fixed pool.
    is_closed: Vec<bool>,
    num_withheld: usize,
    roles: Roles,
    pub policy: Policy,
    pub claims: Claims,
    pub tree: PrefixTree,
    pub history: Option<History>,
    pub num_evicted: u64,
}

impl Pool {
    pub fn new(layout: &Layout, eviction: Eviction) -> Self {
        let mut slots = vec![Slot::Free; layout.num_blocks];
        slots[0] = Slot::Null;
        Self {
            slots,
            free: (1..layout.num_blocks as BlockId).rev().collect(),
            num_idle: 0,
            is_closed: Vec::new(),
            num_withheld: 0,
            roles: Roles::new(layout),
            policy: Policy::new(eviction, layout.num_blocks),
            claims: Claims::default(),
            tree: PrefixTree::new(layout),
            history: None,
            num_evicted: 0,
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
            self.num_evicted += 1;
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

    /// [`Pool::retain`], for a blank block too: it has its old contents until it is handed out.
    pub fn hold(&mut self, block: BlockId) {
        if self.slots[block as usize] != Slot::Free {
            return self.retain(block);
        }
        let index = self.free.iter().rposition(|&it| it == block);
        self.free.remove(index.expect("a free block is listed"));
        self.slots[block as usize] = Slot::Private { refs: 1 };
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
                if self.is_closed(block) {
                    self.give_away(block);
                }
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
                self.remove_keys(block, keys);
            }
            Slot::Idle { .. } => self.release(block),
            Slot::Null | Slot::Free | Slot::Withheld | Slot::Private { .. } => {}
        }
    }

    pub fn evict_all_idle(&mut self) {
        while let Some(node) = self.claims.give_way() {
            self.move_pin(node, ROOT);
        }
        while self.num_idle > 0 {
            self.evict_victim();
        }
    }

    fn evict_victim(&mut self) {
        let victim = self.choose_victim();
        self.evict(victim);
    }

    #[inline(never)]
    fn evict(&mut self, block: BlockId) {
        assert_eq!(self.refs(block), 0, "block {block} is in use");
        self.release(block);
    }

    #[cold]
    fn give_away(&mut self, block: BlockId) {
        if let (Some(keys), Some(history)) = (self.keys(block), &mut self.history) {
            history.give_away(self.tree.hash(keys.last()));
        }
        self.evict(block);
    }

    /// The one way back to the allocator.
    #[inline(always)]
    fn release(&mut self, block: BlockId) {
        match mem::replace(&mut self.slots[block as usize], Slot::Free) {
            Slot::Private { refs: 1 } => {}
            Slot::Idle { keys } => {
                self.policy.remove(block);
                self.remove_keys(block, keys);
                self.num_idle -= 1;
            }
            other => unreachable!("block {block} is to be released, yet {other:?}"),
        }
        if self.is_closed(block) {
            self.withhold(block);
        } else {
            self.free.push(block);
        }
    }

    #[inline(never)]
    fn remove_keys(&mut self, block: BlockId, keys: Keys) {
        self.tree.rekey(block, Some(keys), None);
        self.review(keys.end);
        self.review(keys.inside);
    }

    #[inline]
    fn is_closed(&self, block: BlockId) -> bool {
        self.is_closed.get(block as usize) == Some(&true)
    }

    fn withhold(&mut self, block: BlockId) {
        self.slots[block as usize] = Slot::Withheld;
        self.num_withheld += 1;
    }

    pub fn is_withheld(&self, block: BlockId) -> bool {
        self.slots[block as usize] == Slot::Withheld
    }

    pub fn num_withheld(&self) -> usize {
        self.num_withheld
    }

    /// Withholds these blocks: now, or for a held one when its last reference goes.
    pub fn close(&mut self, ranges: &[Range<BlockId>]) {
        self.is_closed.resize(self.slots.len(), false);
        for block in ranges.iter().cloned().flatten() {
            self.is_closed[block as usize] = true;
            match self.slots[block as usize] {
                Slot::Free => self.withhold(block),
                Slot::Idle { .. } => self.give_away(block),
                _ => {}
            }
        }
        (self.free).retain(|&block| !self.is_closed[block as usize]);
    }

    /// Hands these blocks out again, after all that are blank now.
    pub fn open(&mut self, blocks: Range<BlockId>) {
        let mut opened = Vec::new();
        for block in blocks.rev() {
            self.is_closed[block as usize] = false;
            if self.slots[block as usize] == Slot::Withheld {
                self.slots[block as usize] = Slot::Free;
                opened.push(block);
            }
        }
        self.num_withheld -= opened.len();
        self.free.splice(..0, opened);
    }

    /// Whether all of these blocks are open, or all closed. `None` for a mixture.
    pub fn is_open(&self, blocks: Range<BlockId>) -> Option<bool> {
        let first = self.is_closed(blocks.start);
        let mut all = blocks.map(|block| self.is_closed(block));
        all.all(|is_closed| is_closed == first).then_some(!first)
    }

    pub fn num_held_in(&self, blocks: Range<BlockId>) -> usize {
        blocks.filter(|&block| self.refs(block) > 0).count()
    }

    pub fn eviction_order(&self) -> Vec<BlockId> {
        self.policy.blocks()
    }

    /// Lets the runs of `run_size` ids that have the fewest blank blocks be taken from first.
    pub fn sort_blank_blocks(&mut self, run_size: usize) {
        let mut counts = vec![0; self.slots.len().div_ceil(run_size)];
        (self.free.iter()).for_each(|&block| counts[block as usize / run_size] += 1);
        let rank = |&block: &BlockId| Reverse((counts[block as usize / run_size], block));
        self.free.sort_unstable_by_key(rank);
    }
}
