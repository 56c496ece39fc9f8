//! How a block passes between the tiers.
//!
//! A block's keys and its place in the policy lie in one tier at a time. While the device has the
//! block, a copy on the host is only bytes. When the device needs the room, the copy takes over.

use super::Store;
use crate::error::{Error, Result};
use crate::history::Loss;
use crate::host::{HostCopies, HostCopy, List};
use crate::ids::{BlockId, Key, Keys, ROOT};
use crate::index::Event;
use crate::worker_ops::BlockCopy;

impl Store {
    pub fn host(&self) -> Option<&HostCopies> {
        self.host.as_ref()
    }

    pub fn host_mut(&mut self) -> &mut HostCopies {
        self.host.as_mut().expect("there is a host tier")
    }

    /// The number of device blocks that can be allocated with nothing lost.
    pub fn num_ready(&self) -> usize {
        self.blocks.usage().empty + self.host.as_ref().map_or(0, |it| it.len(List::Stored))
    }

    /// Refuses if allocating this many blocks would lose some that a store is about to save.
    #[inline]
    pub fn require_ready(&self, needed: usize) -> Result<()> {
        match &self.host {
            Some(host) if !host.is_stalled && self.num_ready() < needed => {
                Err(Error::AwaitsCopies { needed })
            }
            _ => Ok(()),
        }
    }

    /// Frees a device block: one that the host has a copy of, if there is any.
    #[inline(never)]
    pub fn evict_from_device(&mut self) {
        let host = self.host_mut();
        let mut oldest = [List::Stored, List::Unstored, List::Storing].into_iter();
        let block = oldest.find_map(|list| host.oldest(list));
        self.leave_to_host(block.expect("a device block is evictable"));
    }

    /// Frees an evictable device block. If the host has a copy, that takes over.
    pub fn leave_to_host(&mut self, block: BlockId) {
        let host = self.host_mut();
        if let HostCopy::Stored(copy) = host.copy_of(block) {
            host.forget(block);
            self.transfer(block, copy);
        } else {
            self.lose(block, Loss::NotStored);
            self.num_evicted += 1;
        }
    }

    /// Gives an evictable device block an empty host block to be stored to. There must be one.
    /// The caller owns the reference to that, until [`Store::finish_store`].
    pub fn start_store(&mut self, source: BlockId) -> BlockCopy {
        let destination = self.blocks.alloc_on_host().expect("a host block is empty");
        (self.host_mut()).set_copy(source, HostCopy::Storing(destination));
        BlockCopy {
            source,
            destination,
        }
    }

    /// Keeps a store's result only if its source has had the same keys all along. Otherwise the
    /// source may have been overwritten while it was read.
    pub fn finish_store(
        &mut self,
        BlockCopy {
            source,
            destination,
        }: BlockCopy,
    ) {
        if self.host_mut().copy_of(source) == HostCopy::Storing(destination) {
            (self.host_mut()).set_copy(source, HostCopy::Stored(destination));
            let keys = self.blocks.keys(source).expect("it has kept its keys");
            self.record_on_host(keys, true);
        } else {
            self.decref(destination);
        }
    }

    /// Gives up a store. Its source is not stored again, or a broken link would be tried for ever.
    pub fn fail_store(&mut self, copy: BlockCopy) {
        if self.host_mut().copy_of(copy.source) == HostCopy::Storing(copy.destination) {
            self.host_mut().set_copy(copy.source, HostCopy::Withheld);
        }
        self.decref(copy.destination);
    }

    /// Evicts a host block that could not be loaded, and drops the caller's reference to it.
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
            && self.host_mut().copy_of(block) == HostCopy::None
        {
            self.host_mut().set_copy(block, HostCopy::Withheld);
        }
    }

    /// Ends what the host has under this key. The device keeps its own block.
    pub fn drop_from_host(&mut self, key: Key) {
        if let Some(block) = self.tree.device_block(key)
            && let HostCopy::Storing(_) | HostCopy::Stored(_) = self.host_mut().copy_of(block)
        {
            let keys = self.blocks.keys(block).expect("it was found by a key");
            self.drop_host_copy(block, keys);
        }
        if let Some(block) = self.tree.host_block(key) {
            self.unpublish(block);
        }
    }

    /// Moves a loaded host block's keys to the device, unless it has lost them since. This takes
    /// over the caller's reference to the host block.
    pub fn finish_load(
        &mut self,
        BlockCopy {
            source,
            destination,
        }: BlockCopy,
    ) {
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
        (self.host_mut()).set_copy(destination, HostCopy::Stored(source));
    }

    /// Empties the host's copy of a block that is in use on the device. Returns whether there was
    /// one.
    pub fn drop_spare_host_copy(&mut self) -> bool {
        let Some(block) = self.host_mut().oldest(List::InUse) else {
            return false;
        };
        let keys = self
            .blocks
            .keys(block)
            .expect("a block with a copy has keys");
        self.drop_host_copy(block, keys);
        true
    }

    /// Ends what the host has of a block that was published under `keys`.
    #[inline]
    pub(super) fn drop_host_copy(&mut self, block: BlockId, keys: Keys) {
        let Some(host) = &mut self.host else {
            return;
        };
        if self.blocks.is_on_host(block) {
            self.record_on_host(keys, false);
        } else if let HostCopy::Stored(copy) = host.set_copy(block, HostCopy::None) {
            self.blocks.decref(copy);
            self.record_on_host(keys, false);
        }
    }

    /// Drops what the host has of a block that a request has just computed again, or added to.
    #[inline(never)]
    pub(super) fn supersede_on_host(&mut self, block: BlockId, old: Option<Keys>, added: Key) {
        if let Some(old) = old {
            self.drop_host_copy(block, old);
        }
        if let Some(older) = self.tree.host_block(added)
            && self.blocks.is_evictable(older)
            && self.blocks.keys(older).map(Keys::longest) == Some(added)
        {
            self.evict(older);
        }
    }

    #[inline]
    pub(super) fn note_evictable(&mut self, block: BlockId, is_evictable: bool) {
        if let Some(host) = &mut self.host
            && !self.blocks.is_on_host(block)
        {
            host.set_evictable(block, is_evictable);
        }
    }

    fn record_on_host(&mut self, keys: Keys, is_stored: bool) {
        let Key { node, group } = keys.longest();
        self.tree.record(node, |hash| Event::Host {
            group,
            hash,
            is_stored,
        });
    }
}
