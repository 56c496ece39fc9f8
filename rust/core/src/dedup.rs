//! Deduplication, which keeps one copy of each prefix. Its rule is "remap before free".
//!
//! Requests that compute a prefix side by side each publish a copy. The oldest copy is the
//! *canonical* one, and the others are *duplicates*. A duplicate goes through three stages:
//!
//! 1. It is published. Steps that write it, or the canonical block, may still be to come.
//! 2. Those steps have finished. The request's row is pointed at the canonical block, and the
//!    engine is told. The duplicate keeps its reference, since steps in flight read it.
//! 3. The engine acknowledges the step that carried the remap, and the duplicate is freed.
//!
//! So no call frees a duplicate that a row still names. If the request ends in between, its
//! duplicates are freed with its other blocks. Under vLLM, an older copy that no request uses is
//! evicted before stage 2, so the canonical block is the oldest copy in use.
//!
//! A duplicate that a KV connector is copying stays in stage 1 until that has ended.

use std::collections::BTreeSet;

use crate::error::Result;
use crate::ids::{BlockId, GroupId, Key, Keys, ROOT};
use crate::pins::Pins;
use crate::pool::Pool;
use crate::requests::{PerTable, Table, TableId, Tables};
use crate::steps::{StepCounter, StepId};

/// A change to a worker's block table: consecutive columns of one row get other blocks.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RowPatch {
    /// The row's group.
    pub group: GroupId,
    /// The first column to change.
    pub column: usize,
    /// The new block for each column.
    pub blocks: Vec<BlockId>,
}

impl RowPatch {
    /// The fewest patches that put each block in its group's column.
    pub(crate) fn covering(mut cells: Vec<(GroupId, usize, BlockId)>) -> Vec<Self> {
        cells.sort_unstable();
        let runs = cells.chunk_by(|a, b| (a.0, a.1 + 1) == (b.0, b.1));
        let patches = runs.map(|run| Self {
            group: run[0].0,
            column: run[0].1,
            blocks: run.iter().map(|&(.., block)| block).collect(),
        });
        patches.collect()
    }
}

struct Duplicate {
    published: StepId,
    group: GroupId,
    column: usize,
}

/// One request's part in deduplication.
#[derive(Default)]
struct Progress {
    is_skipped: bool,
    /// The duplicates in stage 1, oldest first.
    duplicates: Vec<Duplicate>,
    /// The duplicates in stage 2, each with the step that carries its remap.
    replaced: Vec<(StepId, BlockId)>,
}

/// What deduplication remembers between calls.
#[derive(Default)]
pub struct DedupState {
    progress: PerTable<Progress>,
    /// The tables that may have duplicates that are not yet freed.
    pending: BTreeSet<TableId>,
    num_merged: u64,
}

impl DedupState {
    /// Whether a duplicate may be waiting for a step to be acknowledged.
    pub fn awaits_ack(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn num_merged(&self) -> u64 {
        self.num_merged
    }

    #[inline]
    pub fn on_allocate(&mut self, table: TableId, is_skipped: bool) {
        self.progress.entry(table).is_skipped = is_skipped;
    }

    /// Notes that a request publishes, in this step, a block that the tree already has a copy of.
    pub fn on_duplicate(&mut self, table: TableId, group: GroupId, column: usize, step: StepId) {
        let progress = self.progress.entry(table);
        if !progress.is_skipped {
            progress.duplicates.push(Duplicate {
                published: step,
                group,
                column,
            });
            self.pending.insert(table);
        }
    }

    /// Forgets a request's duplicates from the column that `first_withdrawn` gives for a group.
    pub fn on_withdraw(&mut self, table: TableId, first_withdrawn: impl Fn(GroupId) -> usize) {
        let duplicates = &mut self.progress.entry(table).duplicates;
        duplicates.retain(|it| it.column < first_withdrawn(it.group));
    }

    /// Forgets an ended request's duplicates, since a remap would reach the next one with its name.
    #[inline]
    pub fn on_end(&mut self, table: TableId) {
        self.progress.entry(table).duplicates.clear();
    }

    /// Frees the duplicates that a request's rows no longer name, now that no step can read them.
    #[inline]
    pub fn on_free(&mut self, table: TableId, pool: &mut Pool) {
        let replaced = &mut self.progress.entry(table).replaced;
        replaced.iter().for_each(|&(_, block)| pool.decref(block));
        replaced.clear();
    }

    /// Frees the duplicates whose remaps this step carried.
    pub fn on_ack(&mut self, step: StepId, pool: &mut Pool) {
        for table in self.pending_tables() {
            self.free_replaced(table, step, pool);
        }
    }

    /// The blocks that deduplication holds a reference to.
    pub fn blocks(&self) -> impl Iterator<Item = BlockId> {
        let replaced = self.progress.values().flat_map(|it| &it.replaced);
        replaced.map(|&(_, block)| block)
    }

    fn pending_tables(&mut self) -> Vec<TableId> {
        let is_pending = |it: &Progress| !it.duplicates.is_empty() || !it.replaced.is_empty();
        (self.pending).retain(|&table| self.progress.get(table).is_some_and(is_pending));
        self.pending.iter().copied().collect()
    }

    /// A request's duplicates that were published by this step or before.
    fn written(&self, table: TableId, step: StepId) -> impl Iterator<Item = &Duplicate> {
        let progress = self.progress.get(table).into_iter();
        let duplicates = progress.flat_map(|progress| &progress.duplicates);
        duplicates.filter(move |duplicate| duplicate.published <= step)
    }

    /// Only that very step counts, since one that was lost on its way has made no remap.
    fn free_replaced(&mut self, table: TableId, step: StepId, pool: &mut Pool) {
        let replaced = &mut self.progress.entry(table).replaced;
        for (_, block) in replaced.extract_if(.., |&mut (carrier, _)| carrier == step) {
            pool.decref(block);
            self.num_merged += 1;
        }
    }
}

/// The operations on a cache's duplicates, from [`Cache::dedup`](crate::Cache::dedup).
///
/// An engine that numbers its steps calls only [`Dedup::remap_in_step`]. One that does not calls
/// [`Dedup::remap`] and [`Dedup::commit`] for each request.
///
/// ```
/// # use kvtide_core::{AllocRequest, Cache, Layout};
/// let (mut cache, chain) = (Cache::new(Layout::dense(8, 16)?), [[7; 32]]);
/// let computed = cache.begin_step();
/// for request in ["a", "b"] {
///     cache.allocate(request, &AllocRequest::tokens(0, 16), &chain)?;
///     cache.publish(request, 16, &chain)?;
/// }
/// cache.ack(computed);
///
/// let remapped = cache.begin_step();
/// let patches = cache.dedup().remap_in_step(|_| true);
/// assert_eq!((&patches[0].0[..], &patches[0].1.blocks[..]), ("b", &[1][..]));
/// assert_eq!(cache.usage().in_use, 2);
/// cache.ack(remapped);
/// assert_eq!(cache.usage().in_use, 1);
/// # Ok::<(), kvtide_core::Error>(())
/// ```
pub struct Dedup<'a> {
    pub(crate) state: &'a mut DedupState,
    pub(crate) pins: &'a Pins,
    pub(crate) pool: &'a mut Pool,
    pub(crate) tables: &'a mut Tables,
    pub(crate) steps: &'a mut StepCounter,
}

impl Dedup<'_> {
    /// Remaps the duplicates that acknowledged steps have written, for the requests whose rows the
    /// worker can patch before this step. Returns each patch with its request.
    pub fn remap_in_step(&mut self, can_patch: impl Fn(&str) -> bool) -> Vec<(String, RowPatch)> {
        let (written, mut patches) = (self.steps.acked(), Vec::new());
        for table in self.state.pending_tables() {
            if can_patch(self.tables[table].name()) {
                self.evict_older_copies(table, written);
                let own = self.remap_table(table, written).into_iter();
                patches.extend(own.map(|patch| (self.tables[table].name().to_owned(), patch)));
            }
        }
        patches
    }

    /// Whether a request has published a duplicate in the current step.
    pub fn has_new_duplicates(&self, request: &str) -> Result<bool> {
        let progress = self.state.progress.get(self.tables.require(request)?);
        let latest = progress.and_then(|it| it.duplicates.last());
        Ok(latest.is_some_and(|it| it.published == self.steps.current()))
    }

    /// The patches that [`Dedup::remap`] would make now.
    pub fn plan(&self, request: &str, written: StepId) -> Result<Vec<RowPatch>> {
        Ok(self.plan_table(self.tables.require(request)?, written))
    }

    /// Remaps the duplicates that a request published up to the step `written`, which has finished.
    /// Returns the step to [commit](Dedup::commit).
    pub fn remap(&mut self, request: &str, written: StepId) -> Result<StepId> {
        let (table, step) = (self.tables.require(request)?, self.steps.next_step());
        self.remap_table(table, written);
        Ok(step)
    }

    /// Frees the duplicates that a request gave up in this step, unless it has ended since.
    pub fn commit(&mut self, request: &str, step: StepId) {
        if let Ok(table) = self.tables.find(request) {
            self.state.free_replaced(table, step, self.pool);
        }
    }

    fn plan_table(&self, id: TableId, written: StepId) -> Vec<RowPatch> {
        let (table, pool) = (&self.tables[id], &*self.pool);
        let cells = self.state.written(id, written).filter_map(|it| {
            let (own, canonical) = own_and_canonical(pool, table, it)?;
            let can_go = can_replace(pool, own, canonical) && !self.pins.is_in_transfer(own);
            can_go.then_some((it.group, it.column, canonical))
        });
        RowPatch::covering(cells.collect())
    }

    fn remap_table(&mut self, id: TableId, written: StepId) -> Vec<RowPatch> {
        let patches = self.plan_table(id, written);
        let progress = self.state.progress.entry(id);
        let rows = &self.tables[id].rows;
        progress.duplicates.retain(|duplicate| {
            let own = rows[duplicate.group as usize].blocks[duplicate.column];
            duplicate.published > written || self.pins.is_in_transfer(own)
        });
        for patch in &patches {
            let row = &mut self.tables[id].rows[patch.group as usize].blocks[patch.column..];
            for (own, &canonical) in row.iter_mut().zip(&patch.blocks) {
                self.pool.incref(canonical);
                self.pool.unpublish(*own);
                progress.replaced.push((self.steps.current(), *own));
                *own = canonical;
            }
        }
        patches
    }

    /// Evicts the older copies that no request uses. A remap to such a copy would keep both in use
    /// until its acknowledgement, and a full pool would have to preempt a request for that.
    fn evict_older_copies(&mut self, id: TableId, written: StepId) {
        for duplicate in self.state.written(id, written) {
            while let Some((own, older)) = own_and_canonical(self.pool, &self.tables[id], duplicate)
                && self.pool.blocks().is_evictable(older)
                && can_replace(self.pool, older, own)
            {
                self.pool.unpublish(older);
            }
        }
    }
}

/// The request's block and the canonical one, if they are still two. The canonical block was
/// published first, so it is written by the time that the request's is.
fn own_and_canonical(pool: &Pool, table: &Table, it: &Duplicate) -> Option<(BlockId, BlockId)> {
    let own = table.rows[it.group as usize].blocks[it.column];
    let Keys { group, full, .. } = pool.blocks().keys(own)?;
    let canonical = pool.tree().block(Key { node: full, group })?;
    (canonical != own).then_some((own, canonical))
}

/// Whether every lookup that finds `old` would find `new`, which ends the same prefix.
fn can_replace(pool: &Pool, old: BlockId, new: BlockId) -> bool {
    let partial = |block| pool.blocks().keys(block).map_or(ROOT, |keys| keys.partial);
    partial(old) == ROOT || partial(old) == partial(new)
}
