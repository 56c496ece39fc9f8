//! The end of a request, or of its run if it is preempted.

use std::mem;

use super::state::Cache;
use crate::error::Result;
use crate::eviction::{EndedRequest, Hint};
use crate::ids::{BlockId, GroupId, Key, ROOT};
use crate::requests::TableId;

/// How a request ends.
#[derive(Debug, Default, Clone, Copy)]
pub struct Ending {
    /// The number of its tokens whose steps have finished.
    pub num_confirmed: usize,
    /// Whether it has given a whole answer, and was not aborted or preempted.
    pub is_complete: bool,
    /// What its client says of its blocks.
    pub hint: Hint,
    /// A number for its session, if its client names one. A session ends only its own TTL pins.
    pub session: Option<i64>,
}

/// Blocks that stay in use because a step in flight may still touch them.
///
/// [`Cache::finish_free`] consumes this token, so the blocks cannot be freed twice.
#[must_use = "the blocks stay in use until this is given to `Cache::finish_free`"]
#[derive(Debug)]
pub struct DeferredFree {
    table: TableId,
    ending: Ending,
}

impl Cache {
    /// Frees a request at once. What it has published stays cached.
    #[inline]
    pub fn free(&mut self, request: &str) -> Result<()> {
        let deferred = self.defer_free(request, Ending::default())?;
        self.finish_free(deferred);
        Ok(())
    }

    /// The first half of a free. The request's name can be allocated again, but its blocks stay in
    /// use. If it holds the state at the end of its answer, that is published now.
    ///
    /// ```
    /// # use kvtide_core::{AllocRequest, Cache, Ending, Layout};
    /// let mut cache = Cache::new(Layout::dense(100, 16)?);
    /// cache.allocate("a", &AllocRequest::tokens(0, 20), &[])?;
    /// let deferred = cache.defer_free("a", Ending::default())?;
    /// assert_eq!((cache.contains("a"), cache.usage().in_use), (false, 2));
    /// cache.finish_free(deferred);
    /// assert_eq!(cache.usage().in_use, 0);
    /// # Ok::<(), kvtide_core::Error>(())
    /// ```
    #[inline]
    pub fn defer_free(&mut self, request: &str, ending: Ending) -> Result<DeferredFree> {
        let table = self.tables.remove_name(request)?;
        if self.layout.state_block_size.is_some() {
            self.publish_answer_state(table, ending.num_confirmed);
            if ending.is_complete {
                self.demote_old_turn(table);
            }
        }
        if self.layout.has_extra_checkpoints() {
            self.publish_last_checkpoint(table, &ending);
        }
        if let Some(admission) = &mut self.admission {
            let answered = ending.is_complete.then_some(ending.hint);
            admission.on_end(
                &self.layout,
                self.pool.tree(),
                (table, &self.tables[table]),
                answered,
            );
        }
        if let Some(estimates) = &mut self.lru_estimates {
            let (tree, ended) = (self.pool.tree(), (table, &self.tables[table]));
            estimates.on_end(&self.layout, tree, ended, ending.num_confirmed);
        }
        self.dedup.on_end(table);
        self.elastic.forget_patches(table);
        self.cancel_checkpoints(table, 0);
        self.offers.remove_those_of(table);
        Ok(DeferredFree { table, ending })
    }

    /// The second half of a free, once no step can touch the blocks.
    #[inline]
    pub fn finish_free(&mut self, DeferredFree { table: id, ending }: DeferredFree) {
        if let Some(estimates) = &mut self.lru_estimates {
            let usage = self.tiers.usage_without_loads(self.pool.blocks());
            estimates.on_free((&self.layout, usage), id);
        }
        if self.history.as_ref().is_some_and(|it| it.follows(id)) {
            self.free_with_history(id, ending);
        }
        self.dedup.on_free(id, &mut self.pool);
        let table = &self.tables[id];
        for row in &table.rows {
            // Tails are freed first, and so evicted first: a block is no use without those before.
            (row.blocks.iter().rev()).for_each(|&block| self.pool.decref(block));
        }
        self.pool.move_node_ref(table.last_node, ROOT);
        self.tables.close(id);
    }

    /// Takes over a reference to each of `blocks`, until the result is freed.
    pub(super) fn defer_decref(&mut self, blocks: impl Iterator<Item = BlockId>) -> DeferredFree {
        DeferredFree {
            table: self.tables.open_unnamed(blocks),
            ending: Ending::default(),
        }
    }

    /// Records the request in the history. If the evictor has a plan, this frees its rows too.
    #[inline(never)]
    fn free_with_history(&mut self, id: TableId, ending: Ending) {
        let num_kept = self.blocks_for_lru();
        let (table, tree) = (&self.tables[id], self.pool.tree());
        let history = self.history.as_mut().expect("the caller has checked");
        let path = tree.path_to(table.last_node);
        let room = self.layout.tokens_in(num_kept);
        let segments = history.on_free(id, path.len(), room, |depth| tree.hash(path[depth]));
        let request = EndedRequest {
            table,
            path: &path,
            segments: &segments,
            hint: ending.hint,
            session: ending.session,
            are_answers_reused: history.ghosts.are_answers_reused(),
            rewind_rate: history.ghosts.rewind_rate(),
            has_pool_overflowed: history.has_overflowed(),
            is_pinned: &|block| self.pins.contains(block),
        };
        if let Some(disk) = &mut self.disk {
            let chances = self.pool.evictor().chances_of_reuse(&request, tree);
            disk.offer(
                &self.layout,
                &self.pool,
                (&path, table.num_reused),
                &chances,
            );
        }
        let (evictor, mut context) = self.pool.evictor_mut();
        if let Some(plan) = evictor.on_free(&request, &mut context) {
            (self.tables[id].rows.iter_mut()).for_each(|row| row.blocks.clear());
            self.pool.decref_as_planned(plan);
        }
    }

    /// The blocks that LRU could keep beside the running requests.
    ///
    /// Stores and loads need blocks in two tiers at once, under any policy. So tiers that have had
    /// to evict since the last call hold less than their sizes add up to. If that were counted as
    /// hits lost to LRU, adaptive eviction would fall back to LRU for good.
    fn blocks_for_lru(&mut self) -> usize {
        let (blocks, num_evicted) = (self.pool.blocks(), self.pool.num_evicted);
        let num_free = blocks.usage().free() + self.layout.tiers.all().len();
        let history = self.history.as_mut().expect("the caller has checked");
        let has_evicted = mem::replace(&mut history.num_evicted, num_evicted) != num_evicted;
        match has_evicted && self.layout.has_tiers() {
            true => num_free.min(blocks.num_cached() + self.tiers.num_held_by_loads()),
            false => num_free,
        }
    }

    /// Publishes the state that the request has held for its conversation's next turn.
    fn publish_answer_state(&mut self, id: TableId, num_confirmed: usize) {
        let table = &self.tables[id];
        let boundary = self.layout.answer_boundary(num_confirmed, &table.prompt);
        if let Some(position) = boundary.filter(|&it| it <= table.num_published) {
            let node = self.node_at(table, position);
            for group in self.state_groups() {
                self.publish_at(id, Key { node, group }, position);
            }
        }
    }

    /// Records a finished turn, and demotes the state that this puts two turns behind.
    fn demote_old_turn(&mut self, id: TableId) {
        let table = &self.tables[id];
        let (start, end, junction) = (table.num_reused, table.last_state, table.prompt.junction);
        if (1..=table.num_published).contains(&junction) {
            self.conversations.forget(self.node_at(table, junction));
        }
        if end <= start || end == junction {
            return;
        }
        let start = (start > 0).then(|| self.node_at(table, start));
        if let Some(node) = (self.conversations).record_turn(start, self.node_at(table, end)) {
            for group in self.state_groups() {
                self.pool.demote(Key { node, group });
            }
        }
    }

    fn state_groups(&self) -> Vec<GroupId> {
        let states = self.layout.cached_groups().filter(|(_, it)| it.is_state());
        states.map(|(id, _)| id).collect()
    }
}
