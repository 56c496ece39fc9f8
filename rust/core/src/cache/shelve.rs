//! Handing an ended request's blocks to the history and to adaptive eviction.

use std::cmp::Reverse;

use super::Cache;
use crate::eviction::Shelf;
use crate::history::{Class, Stretch};
use crate::tables::Table;
use crate::tree::{Key, NodeId};
use crate::{BlockId, Hint, NULL_BLOCK};

/// A block to let go, and where it ends.
struct Parting {
    end: usize,
    is_sparse: bool,
    block: BlockId,
}

impl Cache {
    /// Records a request that is being released. Adaptive eviction also takes its rows' blocks.
    #[inline(never)]
    pub(super) fn shelve(&mut self, place: usize) {
        let (table, pool) = (&self.tables[place], &mut self.pool);
        let path = pool.tree.path_to(table.tip);
        let Some(history) = &mut pool.history else {
            return;
        };
        if !table.is_preempted {
            history.leave(&table.stretches, path.len(), |it| pool.tree.hash(path[it]));
        }
        let are_answers_reused = history.are_answers_reused();
        if !pool.policy.is_adaptive() {
            return;
        }
        let mut shelves = self.shelves(&self.tables[place], &path, are_answers_reused);
        self.renew_claims(&path);
        self.follow_hint(place, &path);

        let mut partings = self.take_rows(place);
        self.take_passed(place, &path, &mut partings);
        // Tails first, and a state before the attention that it serves.
        partings.sort_by_key(|it| Reverse((it.end, it.is_sparse)));
        let mut partings = partings.into_iter().peekable();
        while let Some((start, shelf)) = shelves.pop() {
            self.pool.fill(shelf);
            self.lending.end_run();
            while let Some(Parting { block, .. }) = partings.next_if(|it| it.end > start) {
                self.lending.note_parting(block, shelf);
                self.pool.put(block);
                self.pool.demote_spare_copy(block);
            }
        }
        self.pool.fill(Shelf::Passed);
    }

    /// The position from which each shelf takes the request's blocks, first to last.
    fn shelves(
        &self,
        table: &Table,
        path: &[NodeId],
        are_answers_reused: bool,
    ) -> Vec<(usize, Shelf)> {
        let (mut shelves, mut start) = (Vec::new(), 0);
        for &Stretch { end, class, .. } in &table.stretches {
            // Where the next turn repeats the answer, that is worth what its prompt is.
            if class != Class::ANSWER || !are_answers_reused || shelves.is_empty() {
                shelves.push((start, Shelf::valued(class, table.hint.priority)));
            }
            start = end.saturating_mul(self.layout.settings.hash_size);
        }
        if let Some(start) = self.released_from(table, path) {
            shelves.retain(|it| it.0 < start);
            shelves.push((start, Shelf::Doomed));
        }
        shelves
    }

    fn released_from(&self, table: &Table, path: &[NodeId]) -> Option<usize> {
        let Hint {
            keep_until,
            num_tokens,
            ..
        } = table.hint;
        let unstated = || match keep_until {
            Some(_) => table.prompt.num_tokens,
            None => self.num_shared(table, path) * self.layout.settings.hash_size,
        };
        table
            .hint
            .releases
            .then(|| num_tokens.unwrap_or_else(unstated))
    }

    fn follow_hint(&mut self, place: usize, path: &[NodeId]) {
        let (table, hash_size) = (&self.tables[place], self.layout.settings.hash_size);
        let depth_of = |position: usize| path.len().min(position / hash_size);
        if !table.hint.releases && table.hint.keep_until.is_none() {
            return;
        }
        let (hint, num_shared) = (table.hint, self.num_shared(table, path));
        let kept = depth_of(hint.num_tokens.unwrap_or(table.prompt.num_tokens));
        if let Some(start) = self.released_from(table, path) {
            self.end_keeps(&path[depth_of(start)..]);
        }
        if let Some(deadline) = hint.keep_until {
            self.keep(&path[..kept], num_shared, deadline);
        }
    }

    /// Takes over the references that the request's rows hold.
    fn take_rows(&mut self, place: usize) -> Vec<Parting> {
        let (mut partings, table) = (Vec::new(), &mut self.tables[place]);
        for (group, row) in self.layout.groups.iter().zip(&mut table.rows) {
            let columns = row.blocks.drain(..).zip(1..);
            let held = columns.filter(|&(block, _)| block != NULL_BLOCK);
            partings.extend(held.map(|(block, number)| Parting {
                end: (number * group.block_size).min(table.num_published).max(1),
                is_sparse: !group.is_dense(),
                block,
            }));
        }
        partings
    }

    /// Takes a reference to each idle state or window that the request restored or computed, so
    /// that it is valued with the attention that it serves. Those before its hit are left alone.
    fn take_passed(&mut self, place: usize, path: &[NodeId], partings: &mut Vec<Parting>) {
        let (hit, hash_size) = (
            self.tables[place].num_reused,
            self.layout.settings.hash_size,
        );
        for (id, group) in self.layout.cached_groups().filter(|(_, it)| !it.is_dense()) {
            let first = group.needed_by_hit(hit, hit + 1).start * group.block_size / hash_size;
            for (depth, &node) in path.iter().enumerate().skip(first) {
                let found = self.pool.tree.block(Key { node, group: id });
                if let Some(block) = found.filter(|&it| self.pool.refs(it) == 0) {
                    self.pool.retain(block);
                    partings.push(Parting {
                        end: (depth + 1) * hash_size,
                        is_sparse: true,
                        block,
                    });
                }
            }
        }
    }

    /// How many of its first hashes other prompts have shared.
    fn num_shared(&self, table: &Table, path: &[NodeId]) -> usize {
        let shared = table.stretches.iter().rfind(|it| it.class.is_shared());
        // The history takes a long start with short questions for one conversation.
        let crossroads = (path.iter()).rposition(|&it| self.pool.tree.is_crossroads(it));
        (shared.map_or(0, |it| it.end)).max(crossroads.map_or(0, |it| it + 1))
    }
}
