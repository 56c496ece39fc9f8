//! What a connector needs to copy blocks out of the cache: their hashes, the states that are worth
//! copying, and loans that keep a block still while it is read.

use std::mem;

use hashbrown::HashMap;

use super::Cache;
use crate::error::ensure;
use crate::eviction::Shelf;
use crate::tree::{Key, ROOT};
use crate::{BlockHash, BlockId, NULL_BLOCK, Result};

/// The prefixes under which a block is found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Label {
    /// The block's group.
    pub group: u16,
    /// The hash of the longest.
    pub hash: BlockHash,
    /// Its length.
    pub position: usize,
    /// The hash of a shorter one, which ends inside the block.
    pub shorter: Option<BlockHash>,
}

/// A block with a request's state after exactly `position` tokens, once the step being built has run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the summary says it")]
pub struct SavedState {
    pub group: u16,
    pub block: BlockId,
    pub position: usize,
}

#[derive(Default)]
pub(super) struct Lending {
    /// Each holds one reference, however often the block is lent.
    loans: HashMap<BlockId, Loan>,
    num_partings: u64,
    /// States not yet handed over, each with its table's place and its key. `None` with no connector.
    saved: Option<Vec<(usize, Key, SavedState)>>,
}

#[derive(Default)]
struct Loan {
    count: usize,
    /// If its request has ended: its turn among the blocks let go, and the shelf that it missed.
    parting: Option<(u64, Shelf)>,
}

impl Lending {
    pub fn blocks(&self) -> impl Iterator<Item = BlockId> {
        self.loans.keys().copied()
    }

    #[inline]
    pub fn offer(&mut self, place: usize, key: Key, block: BlockId, position: usize) {
        if let Some(saved) = &mut self.saved {
            let group = key.group;
            let state = SavedState {
                group,
                block,
                position,
            };
            saved.push((place, key, state));
        }
    }

    #[inline]
    pub fn forget_offers(&mut self, place: usize) {
        if let Some(saved) = &mut self.saved {
            saved.retain(|it| it.0 != place);
        }
    }

    /// Blocks that part from now on do not share a run with those before.
    pub fn end_run(&mut self) {
        self.num_partings += 1;
    }

    #[inline]
    pub fn note_parting(&mut self, block: BlockId, shelf: Shelf) {
        if let Some(loan) = self.loans.get_mut(&block) {
            self.num_partings += 1;
            loan.parting = Some((self.num_partings, shelf));
        }
    }
}

impl Cache {
    /// Has an unused cache keep what [`Cache::find`] and [`Cache::take_saved_states`] answer from.
    pub fn serve_connector(&mut self) -> Result<()> {
        self.pool.tree.open_directory()?;
        self.lending.saved = Some(Vec::new());
        Ok(())
    }

    /// The block of `group` under which the prefix with this hash is found.
    pub fn find(&self, hash: &BlockHash, group: u16) -> Result<Option<BlockId>> {
        ensure!(
            usize::from(group) < self.layout.groups.len(),
            InvalidArgument,
            "there is no group {group}"
        );
        self.pool.tree.find(hash, group)
    }

    /// `None` for a block that lookups cannot find.
    pub fn label(&self, id: usize) -> Result<Option<Label>> {
        let tree = &self.pool.tree;
        Ok(self.pool.keys(self.block(id)?).map(|keys| Label {
            group: keys.group,
            hash: *tree.hash(keys.last()),
            position: tree.depth(keys.last()) * self.layout.settings.hash_size,
            shorter: (keys.end != ROOT && keys.inside != ROOT).then(|| *tree.hash(keys.inside)),
        }))
    }

    /// Keeps these blocks from being evicted, reused or unmapped until each is
    /// [taken back](Cache::take_back) as often. The null block is passed over.
    pub fn lend(&mut self, ids: &[usize]) -> Result<()> {
        let blocks = self.real_blocks(ids)?;
        for &block in &blocks {
            ensure!(
                !self.pool.is_withheld(block),
                InvalidArgument,
                "block {block} cannot be pinned: its memory has been given back"
            );
        }
        for block in blocks {
            let loan = self.lending.loans.entry(block).or_default();
            loan.count += 1;
            if loan.count == 1 {
                self.pool.hold(block);
            }
        }
        Ok(())
    }

    /// Ends one loan of each block. It cannot take away a request's hold.
    pub fn take_back(&mut self, ids: &[usize]) -> Result<()> {
        let (blocks, loans) = (self.real_blocks(ids)?, &mut self.lending.loans);
        let mut counts = HashMap::<_, usize>::new();
        for &block in &blocks {
            let count = counts.entry(block).or_default();
            *count += 1;
            ensure!(
                loans.get(&block).is_some_and(|loan| loan.count >= *count),
                InvalidArgument,
                "block {block} is freed more often than it was pinned"
            );
        }
        let mut ended = Vec::new();
        for block in blocks {
            let loan = loans.get_mut(&block).expect("it was counted");
            loan.count -= 1;
            if loan.count == 0 {
                ended.push((loan.parting, block));
                loans.remove(&block);
            }
        }
        // In whatever order they come back, they go where their request would have put them.
        ended.sort_by_key(|it| it.0);
        let mut next_in_run = None;
        for (parting, block) in ended {
            if let Some((turn, shelf)) = parting {
                if next_in_run != Some(turn) {
                    self.pool.fill(shelf);
                }
                next_in_run = Some(turn + 1);
            }
            self.pool.put(block);
        }
        self.pool.fill(Shelf::Passed);
        Ok(())
    }

    /// The states that requests have published since the last call, in blocks that no step will
    /// overwrite. One that has been evicted or withdrawn since is left out.
    pub fn take_saved_states(&mut self) -> Vec<(&str, SavedState)> {
        let mut saved = (self.lending.saved.as_mut().map(mem::take)).unwrap_or_default();
        saved.retain(|&(_, key, state)| {
            let keys = self.pool.keys(state.block);
            keys.is_some_and(|keys| keys.last_key() == key)
        });
        let named = |(place, _, state): (usize, _, _)| (self.tables[place].name(), state);
        saved.into_iter().map(named).collect()
    }

    /// The published states that a request ends with, if it stops at `position` inside a block.
    pub fn last_states(&self, request: &str, position: usize) -> Result<Vec<SavedState>> {
        let table = &self.tables[self.tables.require(request)?];
        let groups = self.layout.cached_groups();
        let states = groups.filter(|(_, it)| it.is_state() && !it.is_boundary(position));
        let saved = states.filter_map(|(id, group)| {
            let row = &table.rows[id as usize];
            let column = row.states.column_holding(group, position)?;
            let block = row.blocks[column];
            (row.states.is_running(column) && self.pool.is_published(block)).then_some(SavedState {
                group: id,
                block,
                position,
            })
        });
        Ok(saved.collect())
    }

    /// Where the prefill of a prompt of `length` tokens leaves its last cached state, or 0.
    pub fn last_prefill_state(&self, length: usize) -> usize {
        (self.layout.state_size).map_or(0, |_| self.layout.longest_reusable(length))
    }

    fn real_blocks(&self, ids: &[usize]) -> Result<Vec<BlockId>> {
        let real = ids.iter().filter(|&&id| id != NULL_BLOCK as usize);
        real.map(|&id| self.block(id)).collect()
    }
}
