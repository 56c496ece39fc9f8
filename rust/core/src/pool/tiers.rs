//! How a block passes between the device and a tier.
//!
//! A block's keys and its place in the policy lie in one block at a time. While the device has
//! them, a copy in a tier is only bytes. When the device needs the room, the copy takes over.

use super::Pool;
use super::copies::{Copies, List, TierCopy};
use crate::config::Tier;
use crate::error::{Error, Result};
use crate::history::Loss;
use crate::ids::{BlockId, Key, Keys, ROOT};
use crate::index::Event;
use crate::worker_ops::BlockCopy;

impl Pool {
    pub fn copies(&self) -> Option<&Copies> {
        self.copies.as_ref()
    }

    pub fn copies_mut(&mut self) -> &mut Copies {
        self.copies.as_mut().expect("there is a tier")
    }

    /// Whether a transfer is overdue, so that the cache works as if it had no tier.
    pub fn is_stalled(&self) -> bool {
        self.copies().is_some_and(|copies| copies.is_stalled)
    }

    /// The number of device blocks that can be allocated with nothing lost.
    pub fn num_ready(&self) -> usize {
        self.blocks.usage().empty + self.copies().map_or(0, |copies| copies.len(List::Stored))
    }

    /// Refuses if allocating this many blocks would lose some that a store is about to save.
    #[inline]
    pub fn require_ready(&self, needed: usize) -> Result<()> {
        match &self.copies {
            Some(copies) if !copies.is_stalled && self.num_ready() < needed => {
                Err(Error::AwaitsCopies { needed })
            }
            _ => Ok(()),
        }
    }

    /// Frees a device block: one that a tier has a copy of, if there is any.
    #[inline(never)]
    pub fn evict_from_device(&mut self) {
        let copies = self.copies_mut();
        let mut oldest = [List::Stored, List::Unstored, List::Storing].into_iter();
        let block = oldest.find_map(|list| copies.oldest(list));
        self.leave_device(block.expect("a device block is evictable"));
    }

    /// Frees an evictable device block. If a tier has a copy, that takes over.
    pub fn leave_device(&mut self, block: BlockId) {
        let copies = self.copies_mut();
        if let TierCopy::Stored(copy) = copies.copy_of(block) {
            copies.forget(block);
            self.transfer(block, copy);
        } else {
            self.lose(block, Loss::NotStored);
            self.num_evicted += 1;
        }
    }

    /// Gives an evictable device block a tier's empty block to be stored to. There must be one.
    /// The caller owns the reference to that, until [`Pool::end_store`].
    pub fn start_store(&mut self, source: BlockId, tier: Tier) -> BlockCopy {
        let destination = self.blocks.alloc_in(tier);
        self.copies_mut()
            .set_copy(source, TierCopy::Storing(destination));
        BlockCopy {
            source,
            destination,
        }
    }

    /// Keeps a store's result only if its source has had the same keys all along. Otherwise the
    /// source may have been overwritten while it was read. The source of a store that has failed is
    /// withheld, or a broken link would be tried for ever.
    pub fn end_store(&mut self, copy: BlockCopy, has_succeeded: bool) {
        let (source, destination) = (copy.source, copy.destination);
        if self.copies_mut().copy_of(source) != TierCopy::Storing(destination) {
            self.decref(destination);
        } else if has_succeeded {
            (self.copies_mut()).set_copy(source, TierCopy::Stored(destination));
            let keys = self.blocks.keys(source).expect("it has kept its keys");
            self.record_in_tier(destination, keys, true);
        } else {
            self.copies_mut().set_copy(source, TierCopy::Withheld);
            self.decref(destination);
        }
    }

    /// Evicts a tier's block that could not be loaded, and drops the caller's reference to it.
    pub fn fail_load(&mut self, source: BlockId) {
        self.decref(source);
        if self.blocks.is_evictable(source) {
            self.lose(source, Loss::NotStored);
        }
    }

    /// Keeps the device's block with this key from being stored, unless several requests use it.
    pub fn withhold(&mut self, key: Key) {
        if let Some(block) = self.tree.device_block(key)
            && self.blocks.refs(block) <= 1
            && self.copies_mut().copy_of(block) == TierCopy::None
        {
            self.copies_mut().set_copy(block, TierCopy::Withheld);
        }
    }

    /// Drops what the tiers have under this key. The device keeps its own block.
    pub fn drop_from_tiers(&mut self, key: Key) {
        if let Some(block) = self.tree.device_block(key)
            && let TierCopy::Storing(_) | TierCopy::Stored(_) = self.copies_mut().copy_of(block)
        {
            let keys = self.blocks.keys(block).expect("it was found by a key");
            self.drop_copy(block, keys);
        }
        if let Some(block) = self.tree.tier_block(key) {
            self.unpublish(block);
        }
    }

    /// Moves the keys of a load's source to the device, unless it has lost them since. This takes
    /// over the caller's reference to the source.
    pub fn finish_load(&mut self, copy: BlockCopy) {
        let (source, destination) = (copy.source, copy.destination);
        let Some(keys @ Keys { group, .. }) = self.blocks.keys(source) else {
            return self.decref(source);
        };
        for node in [keys.partial, keys.full] {
            if node != ROOT && self.tree.device_block(Key { node, group }).is_none() {
                self.tree.record(node, |hash| Event::Loaded { group, hash });
            }
        }
        self.blocks.set_keys(destination, Some(keys));
        self.tree.rekey(destination, None, Some(keys));
        self.blocks.set_keys(source, None);
        self.tree.rekey(source, Some(keys), None);
        self.copies_mut()
            .set_copy(destination, TierCopy::Stored(source));
    }

    /// Drops a tier's copy of a block that is in use on the device. Returns whether there was one.
    pub fn drop_spare_copy(&mut self) -> bool {
        let Some(block) = self.copies_mut().oldest(List::InUse) else {
            return false;
        };
        let keys = self.blocks.keys(block).expect("it has a copy");
        self.drop_copy(block, keys);
        true
    }

    /// Drops the copies of up to `count` evictable device blocks, from those that would leave the
    /// device last.
    pub fn drop_latest_copies(&mut self, count: usize) {
        let copies = self.copies.as_ref().expect("there is a tier");
        let has_idle_copy = |&block: &BlockId| matches!(copies.copy_of(block), TierCopy::Stored(copy) if !self.blocks.is_pinned(copy));
        let latest: Vec<_> = copies
            .newest(List::Stored)
            .filter(has_idle_copy)
            .take(count)
            .collect();
        for block in latest.into_iter().rev() {
            self.drop_copy(block, self.blocks.keys(block).expect("it has a copy"));
        }
    }

    /// Returns a tier's empty block with one reference. There must be one.
    pub fn alloc_in(&mut self, tier: Tier) -> BlockId {
        self.blocks.alloc_in(tier)
    }

    /// Lets lookups find a tier's block that has been filled from outside, under keys that no block
    /// has.
    pub fn publish_in_tier(&mut self, block: BlockId, keys: Keys) {
        self.blocks.set_keys(block, Some(keys));
        self.tree.rekey(block, None, Some(keys));
        self.record_in_tier(block, keys, true);
    }

    /// Keeps a tier's block from being overwritten. It can still be evicted.
    pub fn pin_contents(&mut self, block: BlockId) {
        self.blocks.pin_contents(block);
    }

    pub fn unpin_contents(&mut self, block: BlockId) {
        self.blocks.unpin_contents(block);
    }

    /// Drops what a tier has of a block that was published under `keys`.
    #[inline]
    pub(super) fn drop_copy(&mut self, block: BlockId, keys: Keys) {
        let Some(copies) = &mut self.copies else {
            return;
        };
        if !self.blocks.is_on_device(block) {
            self.record_in_tier(block, keys, false);
        } else if let TierCopy::Stored(copy) = copies.set_copy(block, TierCopy::None) {
            self.blocks.decref(copy);
            self.record_in_tier(copy, keys, false);
        }
    }

    /// Drops what the tiers have of a block that a request has just computed again, or added to.
    #[inline(never)]
    pub(super) fn supersede_in_tiers(&mut self, block: BlockId, old: Option<Keys>, added: Key) {
        if let Some(old) = old {
            self.drop_copy(block, old);
        }
        if let Some(older) = self.tree.tier_block(added)
            && self.blocks.is_evictable(older)
            && self.blocks.keys(older).map(Keys::longest) == Some(added)
        {
            self.evict(older);
        }
    }

    #[inline]
    pub(super) fn note_evictable(&mut self, block: BlockId, is_evictable: bool) {
        if let Some(copies) = &mut self.copies
            && self.blocks.is_on_device(block)
        {
            copies.set_evictable(block, is_evictable);
        }
    }

    fn record_in_tier(&mut self, block: BlockId, keys: Keys, is_stored: bool) {
        let tier = self.blocks.tier_of(block).expect("it is in a tier");
        let Key { node, group } = keys.longest();
        self.tree.record(node, |hash| Event::InTier {
            tier,
            group,
            hash,
            is_stored,
        });
    }
}
