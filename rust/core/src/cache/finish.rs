//! The end of a request, or of its run until it is preempted.

use super::Cache;
use crate::tree::{Key, ROOT};
use crate::{Detached, Result};

impl Cache {
    /// Publishes the state that the request has held for its next turn. Call it before a free.
    ///
    /// A turn that `is_complete` also sends its conversation's old states to be evicted first.
    pub fn conclude(&mut self, request: &str, num_settled: usize, is_complete: bool) -> Result<()> {
        let place = self.tables.require(request)?;
        if self.layout.state_size.is_none() {
            return Ok(());
        }
        let table = &self.tables[place];
        let landmark = self.layout.answer_landmark(num_settled, &table.prompt);
        if let Some(position) = landmark.filter(|&it| it <= table.num_published) {
            let node = self.node_at(table, position);
            for group in self.state_groups() {
                self.publish_at(place, Key { node, group }, position);
            }
        }
        if is_complete {
            self.record_turn(place);
        }
        Ok(())
    }

    fn record_turn(&mut self, place: usize) {
        let table = &self.tables[place];
        let (start, end, junction) = (table.num_reused, table.last_state, table.prompt.junction);
        if (1..=table.num_published).contains(&junction) {
            self.turns.forget(self.node_at(table, junction));
        }
        if end <= start || end == junction {
            return;
        }
        let start = (start > 0).then(|| self.node_at(table, start));
        if let Some(node) = self.turns.record(start, self.node_at(table, end)) {
            for group in self.state_groups() {
                self.pool.demote(Key { node, group });
            }
        }
    }

    fn state_groups(&self) -> Vec<u16> {
        let states = self.layout.cached_groups().filter(|(_, it)| it.is_state());
        states.map(|(id, _)| id).collect()
    }

    /// Ends or preempts a request. What it published stays cached.
    #[inline]
    pub fn free(&mut self, request: &str) -> Result<()> {
        let detached = self.detach(request)?;
        self.release(detached);
        Ok(())
    }

    /// The first half of a deferred [`Cache::free`]: the request is gone, and its name can be
    /// admitted again, but its blocks stay held.
    #[inline]
    pub fn detach(&mut self, request: &str) -> Result<Detached> {
        let detached = self.tables.detach(request)?;
        self.cancel_checkpoints(detached.place(), 0);
        self.lending.forget_offers(detached.place());
        Ok(detached)
    }

    /// The second half of a deferred [`Cache::free`], once no step can touch the blocks.
    #[inline]
    pub fn release(&mut self, detached: Detached) {
        if !self.tables[detached.place()].stretches.is_empty() {
            self.shelve(detached.place());
        }
        self.tables.close(detached, |table| {
            (table.replaced.iter()).for_each(|&(_, block)| self.pool.put(block));
            for row in &table.rows {
                // Tails go first: a block is no use without those before it.
                (row.blocks.iter().rev()).for_each(|&block| self.pool.put(block));
            }
            self.pool.move_pin(table.tip, ROOT);
        });
    }
}
