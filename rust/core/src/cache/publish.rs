//! Publishing a request's blocks so that lookups find them, and withdrawing them again.

use super::state::Cache;
use crate::chain::Chain;
use crate::config::Group;
use crate::error::{Error, Result, ensure};
use crate::ids::{BlockId, GroupId, Key, Keys, NodeId, ROOT};
use crate::index::Event;
use crate::requests::{Row, Table, TableId};

impl Cache {
    /// Publishes the blocks of a request's first `num_tokens` tokens, as far as `chain` goes. Of
    /// states and windows, it publishes those that the [retention](crate::StateRetention) keeps.
    ///
    /// The blocks must be written by the time that another request reads them. If the step that
    /// writes them is cancelled, [withdraw](Cache::withdraw) them.
    ///
    /// ```
    /// # use kvtide_core::{AllocRequest, Cache, Layout};
    /// let (mut cache, chain) = (Cache::new(Layout::dense(100, 16)?), [[1; 32], [2; 32]]);
    /// cache.allocate("a", &AllocRequest::tokens(0, 40), &chain)?;
    /// cache.publish("a", 40, &chain)?;
    /// assert_eq!(cache.lookup(&chain, 39, 40)?.num_tokens, 32);
    /// cache.withdraw("a", 20)?;
    /// assert_eq!(cache.lookup(&chain, 39, 40)?.num_tokens, 16);
    /// # Ok::<(), kvtide_core::Error>(())
    /// ```
    #[inline]
    pub fn publish(
        &mut self,
        request: &str,
        num_tokens: usize,
        chain: &(impl Chain + ?Sized),
    ) -> Result<()> {
        let id = self.tables.require(request)?;
        let num_hashed = (chain.num_hashes()).saturating_mul(self.layout.settings.hash_block_size);
        let end = num_tokens.min(num_hashed);
        let is_new = end >= self.tables[id].num_published + self.layout.alignment;
        if !is_new || self.layout.cached_groups().next().is_none() {
            return Ok(());
        }
        self.publish_up_to(id, self.layout.align_down(end), chain)
    }

    /// Does what [`Cache::force_withdraw`] does, unless another request has already hit a block.
    pub fn withdraw(&mut self, request: &str, num_written: usize) -> Result<()> {
        let table = &self.tables[self.tables.require(request)?];
        let start = self.last_written(table, num_written);
        let rows = self.layout.groups.iter().zip(&table.rows);
        let mut unwritten = rows.flat_map(|(group, row)| published_after(group, row, start, table));
        if let Some(&block) = unwritten.find(|&&block| self.pool.blocks().refs(block) > 1) {
            return Err(Error::BlockShared(block));
        }
        self.force_withdraw(request, num_written)
    }

    /// Unpublishes what a request has published past its first `num_written` tokens, because the
    /// step that would have written it will not run. The request keeps its blocks.
    pub fn force_withdraw(&mut self, request: &str, num_written: usize) -> Result<()> {
        let id = self.tables.require(request)?;
        self.cancel_checkpoints(id, num_written);
        let table = &self.tables[id];
        let start = self.last_written(table, num_written);
        let checkpoints = self.published_checkpoints(id).filter(|it| it.0 > start);
        for (_, block) in checkpoints.collect::<Vec<_>>() {
            self.pool.unpublish(block);
        }
        for (group, row) in self.layout.groups.iter().zip(&table.rows) {
            let unwritten = published_after(group, row, start, table).iter();
            unwritten.for_each(|&block| self.pool.unpublish(block));
        }
        let last_node = self.node_at(table, start);
        // At the root, nothing says any more that the request's blocks are kept ones.
        let is_stale = last_node == ROOT && self.pool.tree().origins().is_kept(table.last_node);
        self.pool.move_node_ref(table.last_node, last_node);
        let table = &mut self.tables[id];
        table.is_stale |= is_stale;
        (table.num_published, table.last_node) = (start, last_node);
        table.last_state = table.last_state.min(start);
        (table.rows.iter_mut()).for_each(|row| row.states.forget_after(num_written));
        (self.dedup).on_withdraw(id, |group| self.layout.group(group).column(start));
        Ok(())
    }

    /// Offers the disk what a running request has published of its prompt, if the disk is sure to
    /// take that. At the request's end it could be too late: a kill may come first, and a busy
    /// engine may evict the blocks before they are written.
    pub fn offer_prompt(&mut self, request: &str) -> Result<()> {
        let id = self.tables.require(request)?;
        let (Some(disk), Some(history)) = (&mut self.disk, &self.history) else {
            return Ok(());
        };
        let (table, pool) = (&self.tables[id], &self.pool);
        let depth = self.layout.depth_of(table.prompt.num_tokens);
        let chance = pool.evictor().chance_of_reuse(history.class_at(id, depth));
        if disk.takes_all_with(chance) {
            let mut path = pool.tree().path_to(table.last_node);
            path.truncate(depth);
            let chances = [(0, Some(chance))];
            disk.offer(&self.layout, pool, (&path, table.num_reused), &chances);
        }
        Ok(())
    }

    /// Whether lookups can find a block.
    pub fn is_published(&self, id: usize) -> Result<bool> {
        let blocks = self.pool.blocks();
        Ok(blocks.is_published(blocks.checked_id(id)?))
    }

    /// How many tokens into a request every group has a published block, for usage reports.
    pub fn num_published(&self, request: &str) -> Result<usize> {
        let table = &self.tables[self.tables.require(request)?];
        let ends = self.layout.cached_groups().map(|(id, group)| {
            let row = &table.rows[id as usize];
            match (row.blocks.iter()).rposition(|&block| self.pool.blocks().is_published(block)) {
                column if group.is_state() => {
                    let in_row = column.map_or(0, |it| row.states.position_in(group, it));
                    in_row.max(self.last_detached_state(table, id))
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

    /// The position of the request's furthest state if lookups still find it, or 0. Where
    /// checkpoints are detached, the row alone does not show it.
    fn last_detached_state(&self, table: &Table, group: GroupId) -> usize {
        if !self.layout.settings.detached_checkpoints || table.last_state == 0 {
            return 0;
        }
        let node = self.node_at(table, table.last_state);
        (self.pool.tree().block(Key { node, group })).map_or(0, |_| table.last_state)
    }

    fn publish_up_to(
        &mut self,
        id: TableId,
        end: usize,
        chain: &(impl Chain + ?Sized),
    ) -> Result<()> {
        let (table, request) = (&self.tables[id], self.tables[id].name());
        for (id, group) in self.layout.cached_groups() {
            let allocated = table.rows[id as usize].blocks.len() * group.block_size;
            ensure!(
                end <= allocated,
                InvalidArgument,
                "cannot publish {end} tokens of request {request:?}: it has slots for {allocated}"
            );
        }
        let (start, last_node, last_state) =
            (table.num_published, table.last_node, table.last_state);
        let depths = self.layout.depth_of(start)..self.layout.depth_of(end);
        ensure!(
            start == 0 || chain.hash_at(depths.start - 1)? == *self.pool.tree().hash(last_node),
            InvalidArgument,
            "these hashes do not continue the {start} tokens that request {request:?} published"
        );
        let hashes = chain.read(depths)?;

        let (mut node, mut position) = (last_node, start);
        for hash in &hashes {
            node = self.pool.descend(node, hash);
            if let Some(adapter) = self.tables[id].adapter.filter(|_| position == 0) {
                self.pool.set_adapter(node, adapter);
            }
            position += self.layout.settings.hash_block_size;
            for group in 0..self.layout.groups.len() as GroupId {
                if self.is_retained(&self.tables[id], group, position) {
                    self.publish_at(id, Key { node, group }, position);
                }
            }
        }
        self.pool.move_node_ref(last_node, node);
        let table = &mut self.tables[id];
        (table.num_published, table.last_node) = (end, node);
        if self.layout.has_extra_checkpoints() && start < table.prompt.num_tokens {
            self.publish_extra_checkpoints(id, start, last_state);
        }
        Ok(())
    }

    /// Whether to publish a group's block for the prefix of `position` tokens.
    #[inline]
    fn is_retained(&self, table: &Table, id: GroupId, position: usize) -> bool {
        let (layout, group) = (&self.layout, self.layout.group(id));
        group.is_cached
            && match group.is_boundary(position) {
                true => layout.publishes_full_block(group, position, &table.prompt),
                false if table.is_near_capacity => false,
                false => layout.publishes_partial_block(group, position, &table.prompt),
            }
    }

    /// Publishes the block that holds the end of the prefix of `position` tokens in the key's
    /// group, if the request has such a block.
    #[inline]
    pub(super) fn publish_at(&mut self, id: TableId, key: Key, position: usize) {
        if self.tables[id].is_stale {
            return;
        }
        let checkpoint = self.pending_checkpoint(id, key.group, position);
        let (group, table) = (self.layout.group(key.group), &self.tables[id]);
        let row = &table.rows[key.group as usize];
        let Some(block) = checkpoint.or_else(|| row.block_holding(group, position)) else {
            return;
        };
        if group.is_state() {
            if self.pool.blocks().is_published(block) {
                return;
            }
            // The next step overwrites a running state, which is offered once it has been copied.
            let column = row.states.column_holding(group, position);
            if group.is_boundary(position) || !column.is_some_and(|it| row.states.is_running(it)) {
                self.offers.add(id, key, block, position);
            }
        }
        self.publish_block(id, key, position, block);
    }

    /// Publishes a request's block for the prefix of `position` tokens, without offering it to a
    /// connector.
    #[inline]
    pub(super) fn publish_block(&mut self, id: TableId, key: Key, position: usize, block: BlockId) {
        let (group, table) = (self.layout.group(key.group), &mut self.tables[id]);
        let is_partial = !group.is_boundary(position);
        let is_first_copy = self.pool.tree().device_block(key).is_none();
        if group.is_state() {
            if is_first_copy {
                self.conversations.forget(key.node);
            }
            table.last_state = table.last_state.max(position);
        }
        if is_first_copy {
            let group = key.group;
            (self.pool.events()).record(|| Event::Published { group, position });
        } else if group.allows_dedup() && !is_partial {
            let column = group.last_column(position);
            (self.dedup).on_duplicate(id, key.group, column, self.steps.current());
        }
        if group.is_state() || !group.same_step_hits || self.layout.settings.partial_hash_hits {
            self.step.unwritten.insert(block);
        }
        self.pool.publish(block, Keys::one(key, is_partial));
    }

    /// The node of one of the prefixes that a request has published.
    pub(super) fn node_at(&self, table: &Table, position: usize) -> NodeId {
        let generations = self.layout.depth_of(table.num_published - position);
        self.pool.tree().ancestor(table.last_node, generations)
    }

    /// The end of the longest published prefix that lies within the written tokens.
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
