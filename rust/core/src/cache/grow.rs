//! A request's rows from step to step: they grow at the end, and let go of what is outgrown.
//!
//! The worker's copy of a row is only ever appended to. So a column that it may still use never
//! gets another block, and a block that moves on keeps its old column there too.

use std::mem;

use super::Cache;
use crate::error::ensure;
use crate::step::prefill_end;
use crate::tables::Row;
use crate::{
    BlockId, Error, Group, LayerKind, Layout, NULL_BLOCK, Prompt, Result, Retention, Step,
};

/// What an allocation appended to each of a request's rows.
#[derive(Clone, Copy)]
pub struct NewBlocks<'a>(&'a [Row]);

impl<'a> NewBlocks<'a> {
    /// Each group's part.
    pub fn iter(self) -> impl ExactSizeIterator<Item = &'a [BlockId]> {
        self.0.iter().map(|row| &row.blocks[row.num_announced..])
    }

    /// Whether no row grew.
    pub fn is_empty(self) -> bool {
        self.iter().all(<[_]>::is_empty)
    }
}

/// How one row must change for a step.
pub(super) struct Growth {
    /// Columns before this are padded with the null block.
    first_new: usize,
    /// Scratch blocks that the step would leave behind, and that move to the end.
    num_moved: usize,
    /// Blocks that are appended.
    num_taken: usize,
    has_detached_checkpoint: bool,
}

impl Growth {
    /// For a row of `length` columns, the last `num_scratch` of them scratch.
    #[inline(always)]
    pub fn plan(
        layout: &Layout,
        group: &Group,
        length: usize,
        num_scratch: usize,
        step: &Step,
        prompt: &Prompt,
    ) -> Self {
        let mut needed = group.needed_by_step(step, prompt);
        let (mut num_moved, mut has_detached_checkpoint) = (0, false);
        if group.is_state() {
            has_detached_checkpoint = layout.detached_checkpoint(group, step, prompt).is_some();
            needed.start =
                checkpoint_column(layout, group, length, step, prompt).unwrap_or(needed.start);
            num_moved = ((needed.start + num_scratch).saturating_sub(length)).min(num_scratch);
        }
        let first_new = needed.start.max(length);
        Self {
            first_new,
            num_moved,
            num_taken: needed.end.saturating_sub(first_new + num_moved),
            has_detached_checkpoint,
        }
    }

    /// How many blocks it takes from the pool.
    #[inline(always)]
    pub fn num_blocks(&self) -> usize {
        (self.num_taken).saturating_add(usize::from(self.has_detached_checkpoint))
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
    let column = layout.checkpoint(group, step)?.column;
    let is_wanted = layout.settings.retention != Retention::Landmarks
        || step.end >= prefill_end(prompt.num_tokens, step.length);
    // Wanted or not, the worker writes it to any block that it knows in that column.
    (is_wanted || column < length).then_some(column)
}

impl Cache {
    /// How many of the offered tokens to compute now, by the [aligned split](Layout::split). No
    /// request is ever offered more than `max_chunk`.
    pub fn split(&self, offer: &Step, prompt: &Prompt, max_chunk: usize) -> usize {
        // Prefills end, so waiting for those ahead gets their tokens. Decodes keep theirs.
        let best_budget = self.num_prefill_tokens + (offer.end - offer.start);
        self.layout.split(offer, prompt, best_budget.min(max_chunk))
    }

    /// Gives a running request the blocks for its next step, or none of them.
    ///
    /// Either way it is [trimmed](Cache::trim) first.
    #[inline]
    pub fn advance(&mut self, request: &str, step: &Step) -> Result<NewBlocks<'_>> {
        let place = self.tables.require(request)?;
        self.tables[place].is_cramped = self.layout.is_cramped(step.length);
        self.trim_table(place, step.num_settled);
        let (layout, table) = (&self.layout, &self.tables[place]);
        let mut needed = self.num_states_to_save(place, step);
        for (group, row) in layout.groups.iter().zip(&table.rows) {
            ensure!(
                !(group.is_state() && step.is_decode() && step.end - step.start > group.block_size),
                InvalidArgument,
                "a decode step cannot span two boundaries, as the worker saves only one state"
            );
            let (length, num_scratch) = (row.blocks.len(), row.num_scratch);
            let growth = Growth::plan(layout, group, length, num_scratch, step, &table.prompt);
            needed = needed.saturating_add(growth.num_blocks());
        }
        (self.require_available(needed)).inspect_err(|error| self.extents.note_refusal(error))?;
        Ok(self.grow(place, step, &[]))
    }

    /// Lets go of the blocks that the request reads no more after `num_settled` tokens.
    pub fn trim(&mut self, request: &str, num_settled: usize) -> Result<()> {
        self.trim_table(self.tables.require(request)?, num_settled);
        Ok(())
    }

    #[inline]
    pub(super) fn trim_table(&mut self, place: usize, num_settled: usize) {
        let (layout, table) = (&self.layout, &mut self.tables[place]);
        for (group, row) in layout.groups.iter().zip(&mut table.rows) {
            let outgrown = group.outgrown(num_settled, &table.prompt);
            let start = outgrown.start.max(row.num_trimmed);
            let mut end = outgrown.end.min(row.blocks.len());
            if start < end && group.is_state() && !table.is_cramped {
                let landmark = layout.answer_landmark(num_settled, &table.prompt);
                let held = landmark.and_then(|it| row.states.column_holding(group, it));
                end = end.min(held.unwrap_or(end));
            }
            if start < end {
                for block in row.blocks[start..end].iter_mut().rev() {
                    self.pool.put(mem::replace(block, NULL_BLOCK));
                }
                row.num_trimmed = end;
            }
        }
    }

    #[inline]
    pub(super) fn require_available(&self, needed: usize) -> Result<()> {
        match self.num_available() {
            available if available < needed => Err(Error::OutOfBlocks { needed, available }),
            _ => Ok(()),
        }
    }

    #[inline]
    pub(super) fn num_states_to_save(&self, place: usize, step: &Step) -> usize {
        let rows = self.layout.groups.iter().zip(&self.tables[place].rows);
        let doomed = rows.filter_map(|(group, row)| row.state_to_overwrite(group, step));
        doomed.filter(|&it| self.pool.is_published(it)).count()
    }

    /// Takes the blocks that `step` needs. The caller has checked that they are available.
    #[inline(always)]
    pub(super) fn grow(&mut self, place: usize, step: &Step, unzeroed: &[usize]) -> NewBlocks<'_> {
        if self.layout.state_size.is_some() {
            self.save_states(place, step);
            if !step.is_decode() {
                self.num_prefill_tokens += step.end - step.start;
            }
        }
        let (layout, pool, table) = (&self.layout, &mut self.pool, &mut self.tables[place]);
        for (id, (group, row)) in layout.groups.iter().zip(&mut table.rows).enumerate() {
            let (length, num_scratch) = (row.blocks.len(), row.num_scratch);
            let growth = Growth::plan(layout, group, length, num_scratch, step, &table.prompt);
            row.num_announced = length;
            if growth.first_new > length || growth.num_moved > 0 {
                row.skip_to(growth.first_new, growth.num_moved);
            }
            (row.blocks).extend((0..growth.num_taken).map(|_| pool.take()));
            if group.is_zeroed && !unzeroed.contains(&id) {
                self.orders.to_zero.extend(&row.blocks[growth.first_new..]);
            }
            if let LayerKind::State { num_scratch, .. } = group.kind {
                row.num_scratch = num_scratch;
                row.states.record(layout, group, step, row.num_trimmed);
            }
        }
        if layout.settings.detached_checkpoints && !step.is_decode() {
            self.order_checkpoints(place, step);
        }
        NewBlocks(&self.tables[place].rows)
    }

    /// Moves each published state that `step` would overwrite, since the request cannot move.
    #[inline(never)]
    fn save_states(&mut self, place: usize, step: &Step) {
        for (group, row) in self.layout.groups.iter().zip(&self.tables[place].rows) {
            let doomed = row.state_to_overwrite(group, step);
            if let Some(source) = doomed.filter(|&block| self.pool.is_published(block)) {
                let copy = self.pool.take();
                self.pool.move_keys(source, copy);
                self.pool.retain(source);
                self.orders.copies.push((source, copy));
                self.fresh.insert(copy);
                let key = self.pool.keys(copy).expect("it has the keys").last_key();
                self.lending.offer(place, key, copy, step.start);
            }
        }
    }
}

impl Row {
    /// Pads the row up to `column`, and then moves the first `num_moved` scratch blocks there.
    #[inline(never)]
    fn skip_to(&mut self, column: usize, num_moved: usize) {
        let first_scratch = self.blocks.len() - self.num_scratch;
        self.blocks.resize(column, NULL_BLOCK);
        for old in first_scratch..first_scratch + num_moved {
            let block = mem::replace(&mut self.blocks[old], NULL_BLOCK);
            self.blocks.push(block);
        }
    }
}
