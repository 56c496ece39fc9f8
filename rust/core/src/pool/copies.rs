//! Which device blocks have a copy in a tier, in the orders that stores and evictions need.

use std::mem;

use crate::block_list::{BlockList, Links};
use crate::blocks::Blocks;
use crate::error::{Result, ensure};
use crate::ids::BlockId;

/// The block of a tier that has, or is getting, a device block's contents.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum TierCopy {
    #[default]
    None,
    Storing(BlockId),
    /// The device block holds the reference to it.
    Stored(BlockId),
    /// The block is not to be stored, until a request hits it again. Its store has failed, or its
    /// client does not want one.
    Withheld,
    /// The block must never be stored. It leaves the device when a stored block would.
    Barred,
}

/// The lists of device blocks, each from the block that has been in it longest.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum List {
    /// Evictable, with no copy. These are stored next.
    Unstored,
    /// Evictable, with a store under way.
    Storing,
    /// Evictable, with a copy or not to have one. These leave the device next.
    Stored,
    /// In use, with a copy. A tier drops these copies before it evicts anything.
    InUse,
}

#[derive(Default, Clone, Copy)]
struct Entry {
    copy: TierCopy,
    is_evictable: bool,
}

impl Entry {
    fn list(self) -> Option<List> {
        match (self.copy, self.is_evictable) {
            (TierCopy::None, true) => Some(List::Unstored),
            (TierCopy::Storing(_), true) => Some(List::Storing),
            (TierCopy::Stored(_) | TierCopy::Withheld | TierCopy::Barred, true) => {
                Some(List::Stored)
            }
            (TierCopy::Stored(_), false) => Some(List::InUse),
            (_, false) => None,
        }
    }
}

pub struct Copies {
    entries: Vec<Entry>,
    links: Links,
    lists: [BlockList; 4],
    lengths: [usize; 4],
    /// Whether a transfer is overdue. Nothing then waits for a transfer, and none starts.
    pub is_stalled: bool,
}

impl Copies {
    pub fn new(num_device_blocks: usize) -> Self {
        Self {
            entries: vec![Entry::default(); num_device_blocks],
            links: Links::new(num_device_blocks),
            lists: [BlockList::EMPTY; 4],
            lengths: [0; 4],
            is_stalled: false,
        }
    }

    pub fn len(&self, list: List) -> usize {
        self.lengths[list as usize]
    }

    pub fn oldest(&self, list: List) -> Option<BlockId> {
        self.lists[list as usize].oldest()
    }

    pub fn newest(&self, list: List) -> impl Iterator<Item = BlockId> {
        self.links.iter_newest(self.lists[list as usize])
    }

    pub fn copy_of(&self, block: BlockId) -> TierCopy {
        self.entries[block as usize].copy
    }

    /// Whether a device block is evictable, and needs no store before it leaves.
    pub fn is_stored(&self, block: BlockId) -> bool {
        self.entries[block as usize].list() == Some(List::Stored)
    }

    /// Returns the copy that the block had before.
    pub fn set_copy(&mut self, block: BlockId, copy: TierCopy) -> TierCopy {
        let old = self.entries[block as usize];
        self.set(block, Entry { copy, ..old }).copy
    }

    pub fn set_evictable(&mut self, block: BlockId, is_evictable: bool) {
        let copy = match self.copy_of(block) {
            TierCopy::Withheld if !is_evictable => TierCopy::None,
            copy => copy,
        };
        self.set(block, Entry { copy, is_evictable });
    }

    /// Makes a block the last of its list.
    pub fn renew(&mut self, block: BlockId) {
        self.set(block, self.entries[block as usize]);
    }

    /// Makes a block the first of its list.
    pub fn hasten(&mut self, block: BlockId) {
        if let Some(list) = self.entries[block as usize].list() {
            let blocks = &mut self.lists[list as usize];
            self.links.remove(blocks, block);
            self.links.push_oldest(blocks, block);
        }
    }

    pub fn forget(&mut self, block: BlockId) {
        self.set(block, Entry::default());
    }

    /// Gives `new` the copy and the place of `old`. A store that still reads `old` becomes void.
    pub fn replace(&mut self, old: BlockId, new: BlockId) {
        if matches!(self.copy_of(old), TierCopy::Storing(_)) {
            self.set_copy(old, TierCopy::None);
        }
        let entry = mem::take(&mut self.entries[old as usize]);
        self.entries[new as usize] = entry;
        if let Some(list) = entry.list() {
            self.links.replace(&mut self.lists[list as usize], old, new);
        }
    }

    /// The tiers' blocks that device blocks hold a reference to.
    pub fn stored_blocks(&self) -> impl Iterator<Item = BlockId> {
        self.entries.iter().filter_map(|entry| match entry.copy {
            TierCopy::Stored(block) => Some(block),
            TierCopy::None | TierCopy::Storing(_) | TierCopy::Withheld | TierCopy::Barred => None,
        })
    }

    /// Checks that only published blocks have copies, and that each list has just its blocks.
    pub fn check_integrity(&self, blocks: &Blocks) -> Result<()> {
        for (block, entry) in (0..).zip(&self.entries) {
            ensure!(
                entry.is_evictable == blocks.is_evictable(block)
                    && (entry.copy == TierCopy::None || blocks.is_published(block)),
                Corrupt,
                "block {block} has the copy {:?}, which does not suit its state",
                entry.copy
            );
        }
        for list in [List::Unstored, List::Storing, List::Stored, List::InUse] {
            let mut listed: Vec<_> = self.links.iter(self.lists[list as usize]).collect();
            listed.sort_unstable();
            let members =
                ((0..).zip(&self.entries)).filter(|(_, entry)| entry.list() == Some(list));
            ensure!(
                listed.len() == self.len(list) && members.map(|(block, _)| block).eq(listed),
                Corrupt,
                "the list of copies {list:?} disagrees with its blocks"
            );
        }
        Ok(())
    }

    fn set(&mut self, block: BlockId, new: Entry) -> Entry {
        let old = mem::replace(&mut self.entries[block as usize], new);
        if let Some(list) = old.list() {
            self.links.remove(&mut self.lists[list as usize], block);
            self.lengths[list as usize] -= 1;
        }
        if let Some(list) = new.list() {
            self.links.push(&mut self.lists[list as usize], block);
            self.lengths[list as usize] += 1;
        }
        old
    }
}
