//! Keeping one copy of each prefix: remap before free.
//!
//! Requests that compute a prefix side by side each publish a copy, and the oldest copy is the
//! canonical one. A duplicate goes through three moments:
//!
//! 1. It is published. Steps that write it, or the canonical block, may still be to come.
//! 2. Those steps have finished. The request's row is pointed at the canonical block, and the
//!    engine is told. The table goes on holding the duplicate, since steps in flight read it.
//! 3. The engine commits that moment, and the duplicate is released.
//!
//! So no call releases a duplicate that a row still names. If the request ends in between, its
//! duplicates go with its other blocks.

use std::collections::BTreeSet;

use super::Cache;
use crate::tables::{Duplicate, Table};
use crate::tree::{Key, Keys, ROOT};
use crate::{BlockId, Result};

/// A point on the cache's clock: a step, or a call.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(pub u64);

/// Consecutive columns of one row, and the canonical blocks that they now name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Remap {
    /// The row's group.
    pub group: u16,
    /// The first column.
    pub column: usize,
    /// One for each column.
    pub blocks: Vec<BlockId>,
}

#[derive(Default)]
pub(super) struct Merging {
    pub now: Moment,
    /// What was published up to this moment is written.
    pub finished: Moment,
    /// The places of the tables that may have duplicates, to merge or to release.
    pub busy: BTreeSet<usize>,
    num_merged: u64,
}

impl Cache {
    /// How many duplicates have been released in favour of a canonical block.
    pub fn num_merged(&self) -> u64 {
        self.merging.num_merged
    }

    /// Starts a new moment.
    pub fn tick(&mut self) -> Moment {
        self.merging.now.0 += 1;
        self.merging.now
    }

    /// The present moment, if a duplicate or an extent waits for an [answer](Cache::end_step).
    pub fn moment_to_answer(&self) -> Option<Moment> {
        (!self.merging.busy.is_empty() || self.extents.is_any_retiring).then_some(self.merging.now)
    }

    /// Merges what answered steps have written, for the requests whose rows the worker can rewrite
    /// before this step. Returns the remaps that it must make, by request.
    pub fn merge_in_step(&mut self, can_remap: impl Fn(&str) -> bool) -> Vec<(String, Remap)> {
        let (written, mut remaps) = (self.merging.finished, Vec::new());
        for place in self.busy_tables() {
            if can_remap(self.tables[place].name()) {
                self.drop_idle_copies(place, written);
                let merged = self.merge_table(place, written).into_iter();
                remaps.extend(merged.map(|remap| (self.tables[place].name().to_owned(), remap)));
            }
        }
        remaps
    }

    /// The worker has answered `step`. So it has made that step's remaps, and run all before it.
    pub fn end_step(&mut self, step: Moment) {
        self.merging.finished = self.merging.finished.max(step);
        for place in self.busy_tables() {
            self.commit_table(place, step);
        }
    }

    /// Whether the request has published a duplicate at the present moment.
    pub fn has_new_duplicates(&self, request: &str) -> Result<bool> {
        let latest = self.tables[self.tables.require(request)?].duplicates.last();
        Ok(latest.is_some_and(|it| it.published == self.merging.now))
    }

    /// What [`Cache::merge`] would do now.
    pub fn plan_merge(&self, request: &str, written: Moment) -> Result<Vec<Remap>> {
        Ok(self.plan(&self.tables[self.tables.require(request)?], written))
    }

    /// Points the request at the canonical blocks, for what it published up to `written`, all of
    /// which has been written. Returns the moment to [commit](Cache::commit).
    pub fn merge(&mut self, request: &str, written: Moment) -> Result<Moment> {
        let (place, now) = (self.tables.require(request)?, self.tick());
        self.merge_table(place, written);
        Ok(now)
    }

    /// Releases the duplicates that the request gave up at `merged`, if it has not ended since.
    pub fn commit(&mut self, request: &str, merged: Moment) {
        if let Ok(place) = self.tables.find(request) {
            self.commit_table(place, merged);
        }
    }

    fn busy_tables(&mut self) -> Vec<usize> {
        let is_busy = |table: &Table| !table.duplicates.is_empty() || !table.replaced.is_empty();
        (self.merging.busy).retain(|&place| is_busy(&self.tables[place]));
        self.merging.busy.iter().copied().collect()
    }

    fn plan(&self, table: &Table, written: Moment) -> Vec<Remap> {
        let due = table.duplicates.iter().filter(|it| it.published <= written);
        let mut moves: Vec<_> = due
            .filter_map(|it| Some((it.group, it.column, self.pair(table, it)?)))
            .filter(|&(_, _, (own, canonical))| self.can_replace(own, canonical))
            .collect();
        moves.sort_unstable();
        let runs = moves.chunk_by(|a, b| (a.0, a.1 + 1) == (b.0, b.1));
        let remaps = runs.map(|run| Remap {
            group: run[0].0,
            column: run[0].1,
            blocks: run.iter().map(|&(_, _, (_, block))| block).collect(),
        });
        remaps.collect()
    }

    fn merge_table(&mut self, place: usize, written: Moment) -> Vec<Remap> {
        let remaps = self.plan(&self.tables[place], written);
        let table = &mut self.tables[place];
        table.duplicates.retain(|it| it.published > written);
        for remap in &remaps {
            let row = &mut table.rows[remap.group as usize].blocks[remap.column..];
            for (own, &canonical) in row.iter_mut().zip(&remap.blocks) {
                self.pool.retain(canonical);
                self.pool.unpublish(*own);
                table.replaced.push((self.merging.now, *own));
                *own = canonical;
            }
        }
        remaps
    }

    /// Only that very moment: a step that was lost on its way has made no remaps.
    fn commit_table(&mut self, place: usize, merged: Moment) {
        let replaced = &mut self.tables[place].replaced;
        for (_, block) in replaced.extract_if(.., |&mut (moment, _)| moment == merged) {
            self.pool.put(block);
            self.merging.num_merged += 1;
        }
    }

    /// An older copy that no request holds can simply go. Moving to it would hold both copies
    /// until the commit, and a full pool would have to preempt a request for that.
    fn drop_idle_copies(&mut self, place: usize, written: Moment) {
        let table = &self.tables[place];
        for duplicate in table.duplicates.iter().filter(|it| it.published <= written) {
            while let Some((own, older)) = self.pair(table, duplicate)
                && self.pool.refs(older) == 0
                && self.can_replace(older, own)
            {
                self.pool.unpublish(older);
            }
        }
    }

    /// The request's block and the canonical one, if they are still two. The canonical block was
    /// published first, so it is written by the time the request's is.
    fn pair(&self, table: &Table, duplicate: &Duplicate) -> Option<(BlockId, BlockId)> {
        let own = table.rows[duplicate.group as usize].blocks[duplicate.column];
        let Keys { group, end, .. } = self.pool.keys(own)?;
        let canonical = self.pool.tree.block(Key { node: end, group })?;
        (canonical != own).then_some((own, canonical))
    }

    /// Whether every lookup that finds `old` would find `new`, which ends the same prefix.
    fn can_replace(&self, old: BlockId, new: BlockId) -> bool {
        let inside = |block| self.pool.keys(block).map_or(ROOT, |keys| keys.inside);
        inside(old) == ROOT || inside(old) == inside(new)
    }
}
