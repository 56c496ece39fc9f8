//! Publishing the checkpoints that [`StateRetention::AsRoomAllows`](crate::StateRetention) adds.
//!
//! A request has computed these states and windows anyway, and they are only published before it
//! outgrows them. They are evictable from then on, so they cannot cause a preemption.

use super::free::Ending;
use super::state::Cache;
use crate::ids::{BlockId, GroupId, Key};
use crate::requests::TableId;

/// A block that a checkpoint needs, and that lookups do not find yet.
struct Unpublished {
    key: Key,
    /// The position at which the block ends.
    end: usize,
    block: BlockId,
}

impl Cache {
    /// Publishes the extra checkpoints among the tokens that a request has just published from
    /// `start` on. Its latest state before them was at `last_state`.
    #[inline(never)]
    pub(super) fn publish_extra_checkpoints(
        &mut self,
        id: TableId,
        start: usize,
        last_state: usize,
    ) {
        let (table, spacing) = (&self.tables[id], self.layout.checkpoint_spacing());
        let end = table.num_published.min(table.prompt.num_tokens);
        if let Some(block_size) = self.layout.state_block_size {
            // A state exists only where the chunk ends.
            let position = self.layout.last_boundary(end, block_size);
            let previous = last_state.max(table.num_reused);
            let is_wanted =
                position >= previous + spacing || self.layout.serves_tail(position, &table.prompt);
            if position > start.max(previous) && is_wanted {
                self.publish_extra_checkpoint(id, previous, position);
            }
        } else {
            let (first_in_tail, _) = self.layout.tail_hits(&table.prompt).into_inner();
            let (num_reused, unit) = (table.num_reused, self.layout.alignment);
            for position in ((start + 1).next_multiple_of(spacing)..=end).step_by(spacing) {
                self.publish_extra_checkpoint(id, position - spacing, position);
            }
            for position in (first_in_tail.max(start + unit)..=end).step_by(unit) {
                self.publish_extra_checkpoint(id, num_reused, position);
            }
        }
    }

    /// Publishes a checkpoint where a request stops. After a whole answer, it is an extra one.
    /// After an abort or a preemption the request is likely to come again, so it is an ordinary
    /// one.
    #[inline(never)]
    pub(super) fn publish_last_checkpoint(&mut self, id: TableId, ending: &Ending) {
        let (table, unit) = (&self.tables[id], self.layout.state_block_size.unwrap_or(1));
        let end = ending.num_confirmed.min(table.num_published);
        let position = self.layout.last_boundary(end, unit);
        let last_boundary = self.layout.last_boundary(table.prompt.num_tokens, unit);
        let prompt_end = last_boundary.max(table.num_reused);
        if ending.is_complete && position > prompt_end {
            self.publish_extra_checkpoint(id, prompt_end, position);
        } else if !ending.is_complete && position > table.num_reused {
            self.publish_checkpoint(id, position);
            self.promote_checkpoint(id, position);
        }
    }

    /// Makes the checkpoint that a request holds at `position` an ordinary one, if it is an extra.
    #[inline(never)]
    pub(super) fn promote_checkpoint(&mut self, id: TableId, position: usize) {
        let (table, (evictor, _)) = (&self.tables[id], self.pool.evictor_mut());
        for (id, group) in self.layout.checkpoint_groups() {
            let row = table.rows[id as usize].blocks.iter();
            let columns = group.needed_by_hit(position, position + 1);
            (row.take(columns.end).skip(columns.start)).for_each(|&it| evictor.forget_extra(it));
        }
    }

    fn publish_extra_checkpoint(&mut self, id: TableId, previous: usize, position: usize) {
        let blocks = self.publish_checkpoint(id, position);
        if let Some(history) = self.history.as_ref().filter(|_| !blocks.is_empty()) {
            let class = history.class_at(id, self.layout.depth_of(position));
            let (prompt, rate) = (&self.tables[id].prompt, history.ghosts.tail_edit_rate());
            let saving = (self.layout).expected_saving(previous, position, prompt, rate);
            let worth = saving / self.layout.tokens_in(blocks.len()).max(1) as f32;
            (self.pool.evictor_mut().0).on_extra_checkpoint(&blocks, class, worth);
        }
    }

    /// Publishes what a hit at `position` lacks if the request holds all of it, and returns that.
    fn publish_checkpoint(&mut self, id: TableId, position: usize) -> Vec<BlockId> {
        // An engine evicts a block by id because it holds garbage, and it is then unpublished too.
        if self.tables[id].has_seen_eviction_by_id || self.tables[id].is_stale {
            return Vec::new();
        }
        let groups = self.layout.checkpoint_groups();
        let each = groups.map(|(group, _)| self.unpublished(id, group, position));
        let missing = each.collect::<Option<Vec<_>>>().unwrap_or_default();
        let publish = |Unpublished { key, end, block }| {
            self.publish_block(id, key, end, block);
            block
        };
        missing.into_iter().flatten().map(publish).collect()
    }

    /// The blocks that a hit at `position` lacks in one group, or `None` if the request lacks one
    /// too.
    fn unpublished(
        &self,
        id: TableId,
        group: GroupId,
        position: usize,
    ) -> Option<Vec<Unpublished>> {
        let (table, tree) = (&self.tables[id], self.pool.tree());
        let rule = self.layout.group(group);
        let (mut node, mut missing) = (self.node_at(table, position), Vec::new());
        for column in rule.needed_by_hit(position, position + 1).rev() {
            let (key, end) = (Key { node, group }, (column + 1) * rule.block_size);
            if tree.block(key).is_none() {
                let block = table.rows[group as usize].block_holding(rule, end);
                let block = block.filter(|&it| !self.pool.blocks().is_published(it))?;
                missing.push(Unpublished { key, end, block });
            }
            node = tree.ancestor(node, self.layout.depth_of(rule.block_size));
        }
        missing.reverse();
        Some(missing)
    }
}
