//! Letting lookups find a request's blocks, and taking that back.

use super::Cache;
use crate::error::ensure;
use crate::tables::{Duplicate, Row, Table};
use crate::tree::{Key, Keys, NodeId};
use crate::{BlockId, Chain, Error, Group, NULL_BLOCK, Result};

impl Cache {
    /// Lets lookups find what is worth keeping of the request's first `num_tokens` tokens, as far
    /// as `chain` goes.
    ///
    /// It must be written by the time another request reads it. If the step that writes it is
    /// called off, [`Cache::withdraw`] it.
    #[inline]
    pub fn publish(
        &mut self,
        request: &str,
        num_tokens: usize,
        chain: &(impl Chain + ?Sized),
    ) -> Result<()> {
        let place = self.tables.require(request)?;
        let hash_size = self.layout.settings.hash_size;
        let end = num_tokens.min(chain.num_hashes().saturating_mul(hash_size));
        let is_new = end >= self.tables[place].num_published + self.layout.alignment;
        if !is_new || self.layout.cached_groups().next().is_none() {
            return Ok(());
        }
        self.publish_more(request, place, self.layout.align_down(end), chain)
    }

    fn publish_more(
        &mut self,
        request: &str,
        place: usize,
        end: usize,
        chain: &(impl Chain + ?Sized),
    ) -> Result<()> {
        let (table, hash_size) = (&self.tables[place], self.layout.settings.hash_size);
        for (id, group) in self.layout.cached_groups() {
            let allocated = table.rows[id as usize].blocks.len() * group.block_size;
            ensure!(
                end <= allocated,
                InvalidArgument,
                "cannot publish {end} tokens of request {request:?}: it has slots for {allocated}"
            );
        }
        let (start, tip) = (table.num_published, table.tip);
        let depths = start / hash_size..end / hash_size;
        ensure!(
            start == 0 || chain.hash_at(depths.start - 1)? == *self.pool.tree.hash(tip),
            InvalidArgument,
            "these hashes do not continue the {start} tokens that request {request:?} published"
        );
        let hashes: Vec<_> = depths
            .map(|depth| chain.hash_at(depth))
            .collect::<Result<_>>()?;

        let (mut node, mut position) = (tip, start);
        for hash in &hashes {
            node = self.pool.tree.descend(node, hash);
            position += hash_size;
            for group in 0..self.layout.groups.len() as u16 {
                if self.is_worth_keeping(&self.tables[place], group, position) {
                    self.publish_at(place, Key { node, group }, position);
                }
            }
        }
        self.pool.move_pin(tip, node);
        let table = &mut self.tables[place];
        (table.num_published, table.tip) = (end, node);
        Ok(())
    }

    #[inline]
    fn is_worth_keeping(&self, table: &Table, id: u16, position: usize) -> bool {
        let (layout, group) = (&self.layout, &self.layout.groups[id as usize]);
        group.is_cached
            && match group.is_boundary(position) {
                true => layout.keeps_boundary(group, position, &table.prompt),
                false => !table.is_cramped && layout.keeps_inside(group, position, &table.prompt),
            }
    }

    /// Publishes the block that holds the group's part of the prefix of `position` tokens, if the
    /// request has one.
    #[inline]
    pub(super) fn publish_at(&mut self, place: usize, key: Key, position: usize) {
        let checkpoint = self.checkpoint_at(place, key.group, position);
        let (group, table) = (
            &self.layout.groups[key.group as usize],
            &mut self.tables[place],
        );
        let row = &table.rows[key.group as usize];
        let Some(block) = checkpoint.or_else(|| row.block_holding(group, position)) else {
            return;
        };
        let is_inside = !group.is_boundary(position);
        if group.is_state() {
            if self.pool.is_published(block) {
                return;
            }
            if self.pool.tree.block(key).is_none() {
                self.turns.forget(key.node);
            }
            table.last_state = table.last_state.max(position);
            // A running state inside a block is offered once it has moved to a copy.
            let states = &table.rows[key.group as usize].states;
            let column = states.column_holding(group, position);
            if !(is_inside && column.is_some_and(|it| states.is_running(it))) {
                self.lending.offer(place, key, block, position);
            }
        }
        if self.pool.tree.journal.is_some() {
            self.pool.tree.note_arrival(key, position);
        }
        let may_merge = group.is_mergeable() && !is_inside && !table.keeps_own_blocks;
        if may_merge && self.pool.tree.block(key).is_some() {
            table.duplicates.push(Duplicate {
                published: self.merging.now,
                group: key.group,
                column: group.last_column(position),
            });
            self.merging.busy.insert(place);
        }
        if group.is_state() || !group.same_step_hits || self.layout.settings.hits_inside_blocks {
            self.fresh.insert(block);
        }
        self.pool.publish(block, Keys::one(key, is_inside));
    }

    /// [`Cache::force_withdraw`], unless another request has already reused one of the blocks.
    pub fn withdraw(&mut self, request: &str, num_written: usize) -> Result<()> {
        let table = &self.tables[self.tables.require(request)?];
        let start = self.last_written(table, num_written);
        let rows = self.layout.groups.iter().zip(&table.rows);
        let mut unwritten = rows.flat_map(|(group, row)| published_after(group, row, start, table));
        if let Some(&block) = unwritten.find(|&&block| self.pool.refs(block) > 1) {
            return Err(Error::BlockShared(block));
        }
        self.force_withdraw(request, num_written)
    }

    /// Unpublishes what the request published past its first `num_written` tokens, because the
    /// step that would have written it will not run. The request keeps its blocks.
    pub fn force_withdraw(&mut self, request: &str, num_written: usize) -> Result<()> {
        let place = self.tables.require(request)?;
        self.cancel_checkpoints(place, num_written);
        let table = &self.tables[place];
        let start = self.last_written(table, num_written);
        let checkpoints = self.published_checkpoints(place).filter(|it| it.0 > start);
        for (_, block) in checkpoints.collect::<Vec<_>>() {
            self.pool.unpublish(block);
        }
        for (group, row) in self.layout.groups.iter().zip(&table.rows) {
            let unwritten = published_after(group, row, start, table).iter();
            unwritten.for_each(|&block| self.pool.unpublish(block));
        }
        let tip = self.node_at(table, start);
        self.pool.move_pin(table.tip, tip);
        let table = &mut self.tables[place];
        (table.num_published, table.tip) = (start, tip);
        table.last_state = table.last_state.min(start);
        let groups = &self.layout.groups;
        (table.duplicates).retain(|it| it.column < groups[it.group as usize].column(start));
        (table.rows.iter_mut()).for_each(|row| row.states.forget_after(num_written));
        Ok(())
    }

    /// How many tokens into `request` every group has a published block, for usage reports.
    pub fn num_published(&self, request: &str) -> Result<usize> {
        let table = &self.tables[self.tables.require(request)?];
        let ends = self.layout.cached_groups().map(|(id, group)| {
            let row = &table.rows[id as usize];
            let mut blocks = row.blocks.iter();
            match blocks.rposition(|&block| self.pool.is_published(block)) {
                column if group.is_state() => {
                    let in_row = column.map_or(0, |it| row.states.position_in(group, it));
                    in_row.max(self.last_state_out_of_row(table, id))
                }
                None => 0,
                Some(column) if column < group.column(table.num_published) => {
                    (column + 1) * group.block_size
                }
                Some(_) => self.layout.longest_reusable(table.prompt.num_tokens),
            }
        });
        Ok(ends.min().unwrap_or(0))
    }

    /// The position of the request's furthest state, if lookups still find it, or 0. Where
    /// checkpoints are detached, the row alone does not show it.
    fn last_state_out_of_row(&self, table: &Table, group: u16) -> usize {
        if !self.layout.settings.detached_checkpoints || table.last_state == 0 {
            return 0;
        }
        let node = self.node_at(table, table.last_state);
        (self.pool.tree.block(Key { node, group })).map_or(0, |_| table.last_state)
    }

    /// The node of one of the prefixes that a request has published.
    pub(super) fn node_at(&self, table: &Table, position: usize) -> NodeId {
        let generations = (table.num_published - position) / self.layout.settings.hash_size;
        self.pool.tree.ancestor(table.tip, generations)
    }

    fn last_written(&self, table: &Table, num_written: usize) -> usize {
        let aligned = self.layout.align_down(num_written);
        aligned.clamp(table.num_reused, table.num_published)
    }
}

/// The blocks that can have been published for the tokens from `start` on.
fn published_after<'a>(group: &Group, row: &'a Row, start: usize, table: &Table) -> &'a [BlockId] {
    match group.is_cached && start < table.num_published {
        true => &row.blocks[group.column(start)..],
        false => &[],
    }
}

impl Row {
    #[inline]
    fn block_holding(&self, group: &Group, position: usize) -> Option<BlockId> {
        let column = match group.is_state() {
            true => self.states.column_holding(group, position)?,
            false => group.last_column(position),
        };
        Some(self.blocks[column]).filter(|&block| block != NULL_BLOCK)
    }
}
