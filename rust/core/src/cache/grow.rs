//! A running request's rows from step to step. They grow at the end, and free what they outgrow.
//!
//! The worker only ever appends to its copy of a row. So a column that it may still use never gets
//! another block here, and a block that moves to a later column keeps its old column there too.

use std::mem;

use super::state::Cache;
use crate::config::{Group, LayerKind, Layout, Prompt, StateRetention, Step, prefill_end};
use crate::error::{Result, ensure};
use crate::ids::{BlockId, NULL_BLOCK};
use crate::requests::{Row, TableId};
use crate::worker_ops::BlockCopy;

/// A request holds on to a block that it can do without only while this part of the pool is free.
const ROOM_DIVISOR: usize = 16;

/// The blocks that an allocation has appended to each of a request's rows.
#[derive(Clone, Copy)]
pub struct NewBlocks<'a>(&'a [Row]);

impl<'a> NewBlocks<'a> {
    /// Each group's new blocks.
    pub fn iter(self) -> impl ExactSizeIterator<Item = &'a [BlockId]> {
        self.0.iter().map(|row| &row.blocks[row.num_sent..])
    }

    /// Whether no row has grown.
    pub fn is_empty(self) -> bool {
        self.iter().all(<[_]>::is_empty)
    }
}

/// The change that one row needs for a step.
pub(super) struct Growth {
    /// The first column to get a block. New columns before it are padded with the null block.
    first_new: usize,
    /// The number of speculative blocks that the step would leave behind. They move to the end.
    num_moved: usize,
    /// The number of blocks to allocate and append.
    num_appended: usize,
    has_detached_checkpoint: bool,
}

impl Growth {
    /// Plans for a row of `length` columns, of which the last `num_speculative` are speculative.
    #[inline(always)]
    pub fn plan(
        layout: &Layout,
        group: &Group,
        length: usize,
        num_speculative: usize,
        step: &Step,
        prompt: &Prompt,
    ) -> Self {
        let mut needed = group.needed_by_step(step, prompt);
        let (mut num_moved, mut has_detached_checkpoint) = (0, false);
        if group.is_state() {
            has_detached_checkpoint = layout.detached_checkpoint(group, step, prompt).is_some();
            needed.start =
                checkpoint_column(layout, group, length, step, prompt).unwrap_or(needed.start);
            num_moved =
                ((needed.start + num_speculative).saturating_sub(length)).min(num_speculative);
        }
        let first_new = needed.start.max(length);
        Self {
            first_new,
            num_moved,
            num_appended: needed.end.saturating_sub(first_new + num_moved),
            has_detached_checkpoint,
        }
    }

    /// The number of blocks that it allocates.
    #[inline(always)]
    pub fn num_blocks(&self) -> usize {
        (self.num_appended).saturating_add(usize::from(self.has_detached_checkpoint))
    }
}

/// The column that must have a block for the step's checkpoint, in a row of `length` columns.
#[inline(never)]
fn checkpoint_column(
    layout: &Layout,
    group: &Group,
    length: usize,
    step: &Step,
    prompt: &Prompt,
) -> Option<usize> {
    let column = layout.checkpoint_in_row(group, step)?.column;
    let is_wanted = matches!(
        layout.settings.retention,
        StateRetention::All | StateRetention::Every(_)
    ) || step.end >= prefill_end(prompt.num_tokens, step.length);
    // The worker writes even an unwanted checkpoint, if it knows of a block in that column.
    (is_wanted || column < length).then_some(column)
}

impl Cache {
    /// How many of the offered tokens to compute now, by the [aligned split](Layout::split).
    ///
    /// `max_chunk` is the most tokens that the engine ever offers to one request.
    pub fn split(&self, offer: &Step, prompt: &Prompt, max_chunk: usize) -> usize {
        // The prefills ahead will end and leave their budget to this request. Decodes keep theirs.
        let best_budget = self.step.num_prefill_tokens + (offer.end - offer.start);
        self.layout.split(offer, prompt, best_budget.min(max_chunk))
    }

    /// Gives a running request all the blocks for its next step, or none of them.
    ///
    /// Either way, the request is [trimmed](Cache::trim) first.
    ///
    /// ```
    /// # use kvtide_core::{AllocRequest, Cache, Layout, Step};
    /// let mut cache = Cache::new(Layout::dense(100, 16)?);
    /// cache.allocate("a", &AllocRequest::tokens(0, 15), &[])?;
    /// assert!(cache.advance("a", &Step::prefill(15, 16))?.is_empty());
    /// assert!(cache.advance("a", &Step::prefill(16, 17))?.iter().eq([[2]]));
    /// # Ok::<(), kvtide_core::Error>(())
    /// ```
    #[inline]
    pub fn advance(&mut self, request: &str, step: &Step) -> Result<NewBlocks<'_>> {
        let id = self.tables.require(request)?;
        self.tables[id].is_near_capacity = self.layout.is_near_capacity(step.length);
        let (layout, table) = (&self.layout, &self.tables[id]);
        let mut needed = self.num_states_to_move(id, step);
        for (group, row) in layout.groups.iter().zip(&table.rows) {
            ensure!(
                !(group.is_state() && step.is_decode() && step.end - step.start > group.block_size),
                InvalidArgument,
                "a decode step cannot span two boundaries, as the worker saves only one state"
            );
            let (length, num_speculative) = (row.blocks.len(), row.num_speculative);
            let growth = Growth::plan(layout, group, length, num_speculative, step, &table.prompt);
            needed = needed.saturating_add(growth.num_blocks());
        }
        let has_room =
            || self.usage().free() >= needed.saturating_add(layout.num_blocks / ROOM_DIVISOR);
        let holds_last_window =
            layout.has_extra_checkpoints() && !self.step.was_short && has_room();
        self.trim_table(id, step.num_confirmed, holds_last_window);
        while let Err(refusal) =
            (self.pool.require_free(needed)).and_then(|()| self.pool.require_ready(needed))
        {
            self.make_room(true, refusal)?;
        }
        Ok(self.grow(id, step, &[]))
    }

    /// Frees the blocks that a request reads no more once `num_confirmed` tokens are computed.
    pub fn trim(&mut self, request: &str, num_confirmed: usize) -> Result<()> {
        self.trim_table(self.tables.require(request)?, num_confirmed, false);
        Ok(())
    }

    /// With `holds_last_window`, a request keeps the window for a checkpoint in case its next
    /// token is its last. That takes a block more only if hits are not aligned with the window.
    #[inline]
    pub(super) fn trim_table(
        &mut self,
        id: TableId,
        num_confirmed: usize,
        holds_last_window: bool,
    ) {
        let (layout, table) = (&self.layout, &mut self.tables[id]);
        for (group, row) in layout.groups.iter().zip(&mut table.rows) {
            let outgrown = group.outgrown(num_confirmed, &table.prompt);
            let start = outgrown.start.max(row.num_trimmed);
            let mut end = outgrown.end.min(row.blocks.len());
            // The answer's latest state stays in use, for the conversation's next turn.
            if start < end && group.is_state() && !table.is_near_capacity {
                let boundary = layout.answer_boundary(num_confirmed, &table.prompt);
                let column = boundary.and_then(|it| row.states.column_holding(group, it));
                end = end.min(column.unwrap_or(end));
            }
            if start < end && holds_last_window && group.lookback().is_some() {
                let hit = layout.longest_reusable(num_confirmed + 2);
                end = end.min(group.needed_by_hit(hit, hit + 1).start);
            }
            if start < end {
                for block in row.blocks[start..end].iter_mut().rev() {
                    self.pool.decref(mem::replace(block, NULL_BLOCK));
                }
                row.num_trimmed = end;
            }
        }
    }

    /// The number of published states that `step` would overwrite.
    #[inline]
    pub(super) fn num_states_to_move(&self, id: TableId, step: &Step) -> usize {
        let rows = self.layout.groups.iter().zip(&self.tables[id].rows);
        let overwritten = rows.filter_map(|(group, row)| row.state_to_overwrite(group, step));
        (overwritten.filter(|&it| self.pool.blocks().is_published(it))).count()
    }

    /// Allocates the blocks that `step` needs. The caller has checked that enough are free.
    #[inline(always)]
    pub(super) fn grow(&mut self, id: TableId, step: &Step, unzeroed: &[usize]) -> NewBlocks<'_> {
        if self.layout.state_block_size.is_some() {
            self.move_published_states(id, step);
            if !step.is_decode() {
                self.step.num_prefill_tokens += step.end - step.start;
            }
        }
        if !step.is_decode()
            && let Some(admission) = &mut self.admission
        {
            admission.on_chunk(step);
        }
        let (layout, pool, table) = (&self.layout, &mut self.pool, &mut self.tables[id]);
        for (index, (group, row)) in layout.groups.iter().zip(&mut table.rows).enumerate() {
            let (length, num_speculative) = (row.blocks.len(), row.num_speculative);
            let growth = Growth::plan(layout, group, length, num_speculative, step, &table.prompt);
            row.num_sent = length;
            if growth.first_new > length || growth.num_moved > 0 {
                row.skip_to(growth.first_new, growth.num_moved);
            }
            (row.blocks).extend((0..growth.num_appended).map(|_| pool.alloc()));
            if group.is_zeroed && !unzeroed.contains(&index) {
                self.pending.to_zero.extend(&row.blocks[growth.first_new..]);
            }
            if let LayerKind::State {
                num_speculative, ..
            } = group.kind
            {
                row.num_speculative = num_speculative;
                row.states.record_step(layout, group, step, row.num_trimmed);
            }
        }
        if layout.settings.detached_checkpoints && !step.is_decode() {
            self.allocate_checkpoints(id, step);
        }
        NewBlocks(&self.tables[id].rows)
    }

    /// Copies each published state that `step` would overwrite, and moves its keys to the copy.
    /// The request itself cannot move, since the worker's row is only appended to.
    #[inline(never)]
    fn move_published_states(&mut self, id: TableId, step: &Step) {
        for (group, row) in self.layout.groups.iter().zip(&self.tables[id].rows) {
            if let Some(source) = row.state_to_overwrite(group, step)
                && let Some(keys) = self.pool.blocks().keys(source)
            {
                let destination = self.pool.alloc();
                self.pool.move_keys(source, destination);
                self.pool.incref(source);
                self.pending.copies.push(BlockCopy {
                    source,
                    destination,
                });
                self.step.unwritten.insert(destination);
                self.offers.add(id, keys.longest(), destination, step.start);
            }
        }
    }
}
