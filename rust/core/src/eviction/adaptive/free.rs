//! Which queue each of an ended request's blocks joins, and in what order.
//!
//! Each segment of the request's tokens goes to the queue of its class. For example, a chat turn
//! with a shared system prompt frees two batches: its own tokens with its answer, from the last
//! block to the first, and then the system prompt.

use std::cmp::Reverse;
use std::ops::Range;

use hashbrown::HashSet;

use super::claims::Turn;
use super::policy::{Adaptive, LateBlock};
use super::scores::level_of;
use crate::config::Group;
use crate::eviction::messages::{Batch, Context, EndedRequest, FreePlan, Queue, Reserve};
use crate::history::Class;
use crate::ids::{BlockId, Key, NULL_BLOCK, NodeId};
use crate::index::PrefixTree;

struct FreedBlock {
    /// The position at which the block's tokens end.
    end: usize,
    /// Whether it is a state or a window, and not dense attention.
    is_sparse: bool,
    block: BlockId,
}

impl Adaptive {
    pub fn on_free(&mut self, request: &EndedRequest<'_>, context: &mut Context<'_>) -> FreePlan {
        let queues = self.queues_by_position(request, context.tree);
        self.update_waiters(request.path, context);
        self.follow_hint(request, context);

        let outgrown = self.outgrown_blocks(request, context);
        let for_rewind = self.rewind_blocks(request, context);
        let adopted = outgrown
            .iter()
            .chain(&for_rewind)
            .map(|freed| freed.block)
            .collect();
        let mut freed = self.blocks_in_rows(request);
        freed.extend(outgrown);
        let mut batches = into_batches(freed, &queues);
        // In the request's own run, the next turn's hit would leave these behind as abandoned.
        if !for_rewind.is_empty() {
            batches.extend(into_batches(for_rewind, &queues));
        }
        self.note_late_blocks(&batches, request.is_pinned);
        FreePlan { adopted, batches }
    }

    /// Until the history has evidence, all is presumed to be reused, as under LRU.
    pub fn chance_of_reuse(&self, class: Class) -> f32 {
        if self.ranking.is_young(&self.runs) {
            1.0
        } else if self.ranking.is_never_reused(&self.runs) {
            0.0
        } else {
            self.ranking.scores.hit_density.chance_of_reuse(class)
        }
    }

    /// A client that asks for a TTL is taken at its word. Each level of priority doubles a chance.
    pub fn chances_of_reuse(
        &self,
        request: &EndedRequest<'_>,
        tree: &PrefixTree,
    ) -> Vec<(usize, Option<f32>)> {
        let chance_in = |queue| match queue {
            Queue::Scored { .. } if request.hint.ttl_deadline.is_some() => Some(1.0),
            Queue::Scored { class, level, .. } => {
                Some((self.chance_of_reuse(class) * 2.0_f32.powi(level.into())).min(1.0))
            }
            _ => None,
        };
        let queues = self.queues_by_position(request, tree).into_iter();
        queues
            .map(|(start, queue)| (start, chance_in(queue)))
            .collect()
    }

    /// Puts unpinned blocks where their requests would have, in whatever order they come back.
    pub fn on_unpin(&mut self, blocks: Vec<BlockId>) -> Vec<Batch> {
        let with_places = (blocks.into_iter()).map(|id| (self.late_blocks.remove(&id), id));
        let mut sorted: Vec<_> = with_places.collect();
        sorted.sort_by_key(|&(late, _)| late);

        let batch_in = |queue| Batch {
            queue,
            blocks: Vec::new(),
        };
        let (mut batches, mut next_in_batch) = (vec![batch_in(Queue::FreedMidRequest)], None);
        for (late, block) in sorted {
            if let Some(LateBlock { free_order, queue }) = late
                && next_in_batch.replace(free_order + 1) != Some(free_order)
            {
                batches.push(batch_in(queue));
            }
            (batches.last_mut().expect("there is a batch").blocks).push(block);
        }
        batches
    }

    fn note_late_blocks(&mut self, batches: &[Batch], is_pinned: impl Fn(BlockId) -> bool) {
        for &Batch { queue, ref blocks } in batches {
            // Skipping a number keeps this batch apart from the one before.
            self.next_free_order += 1;
            for &block in blocks.iter().filter(|&&block| is_pinned(block)) {
                let free_order = self.next_free_order;
                self.next_free_order += 1;
                (self.late_blocks).insert(block, LateBlock { free_order, queue });
            }
        }
    }

    /// Each queue that takes some of the request's blocks, with the position at which they start.
    fn queues_by_position(
        &self,
        request: &EndedRequest<'_>,
        tree: &PrefixTree,
    ) -> Vec<(usize, Queue)> {
        let (mut queues, mut start) = (Vec::new(), 0);
        for segment in request.segments {
            // An answer that the next turn will repeat is as valuable as its prompt.
            let joins_prompt = segment.class == Class::ANSWER && request.are_answers_reused;
            if !joins_prompt || queues.is_empty() {
                let queue = Queue::Scored {
                    class: segment.class,
                    level: level_of(request.hint.priority),
                    reserve: Reserve::for_repeats(segment.num_repeats, request.has_pool_overflowed),
                    is_on_disk: false,
                };
                queues.push((start, queue));
            }
            start = (segment.end).saturating_mul(self.layout.settings.hash_block_size);
        }
        if let Some(start) = self.released_from(request, tree) {
            queues.retain(|it| it.0 < start);
            queues.push((start, Queue::EvictFirst));
        }
        queues
    }

    /// The position from which the client has released the request's tokens, if it has.
    fn released_from(&self, request: &EndedRequest<'_>, tree: &PrefixTree) -> Option<usize> {
        let hint = request.hint;
        let by_default = || match hint.ttl_deadline {
            Some(_) => request.table.prompt.num_tokens,
            None => shared_depth(request, tree) * self.layout.settings.hash_block_size,
        };
        (hint.releases).then(|| hint.num_tokens.unwrap_or_else(by_default))
    }

    fn follow_hint(&mut self, request: &EndedRequest<'_>, context: &mut Context<'_>) {
        let (hint, path) = (request.hint, request.path);
        if path.is_empty() || (!hint.releases && hint.ttl_deadline.is_none()) {
            return;
        }
        let depth_of = |position: usize| path.len().min(self.layout.depth_of(position));
        let num_prompt_tokens = request.table.prompt.num_tokens;
        let pinned = depth_of(hint.num_tokens.unwrap_or(num_prompt_tokens));
        let turn = Turn {
            session: request.session,
            num_prompt_tokens,
            // A prompt of less than a block is known by the block that its answer completes.
            prompt: &path[..depth_of(num_prompt_tokens).max(1)],
            shared_depth: shared_depth(request, context.tree),
            prefix_depth: hint.ttl_deadline.and(hint.num_tokens).map(depth_of),
        };
        if let Some(released) = self.released_from(request, context.tree).map(depth_of) {
            self.end_own_claims(&path[released..], &turn, context);
        }
        if let Some(deadline) = hint.ttl_deadline {
            self.add_ttl_pin(&path[..pinned], &turn, deadline, context);
        }
    }

    fn blocks_in_rows(&self, request: &EndedRequest<'_>) -> Vec<FreedBlock> {
        let (mut freed, table) = (Vec::new(), request.table);
        for (group, row) in self.layout.groups.iter().zip(&table.rows) {
            let columns = row.blocks.iter().copied().zip(1..);
            let in_use = columns.filter(|&(block, _)| block != NULL_BLOCK);
            freed.extend(in_use.map(|(block, number)| FreedBlock {
                end: (number * group.block_size).min(table.num_published).max(1),
                is_sparse: !group.is_dense(),
                block,
            }));
        }
        freed
    }

    /// The evictable states and windows that the request restored or computed and then outgrew.
    /// They are scored with the attention that they serve. Those before its hit are left alone,
    /// and so are extra checkpoints, unless the client has released the request.
    fn outgrown_blocks(
        &self,
        request: &EndedRequest<'_>,
        context: &Context<'_>,
    ) -> Vec<FreedBlock> {
        let hit = request.table.num_reused;
        let positions = |group: &Group| first_read(group, hit)..usize::MAX;
        let mut outgrown = self.sparse_blocks(request.path, positions, context);
        outgrown.retain(|freed| request.hint.releases || !self.is_extra_checkpoint(freed.block));
        outgrown
    }

    /// The checkpoint at the start of the request's task, if the request has passed it by and a
    /// rewind is likely. No turn hits it until then, so each must refresh it.
    fn rewind_blocks(&self, request: &EndedRequest<'_>, context: &Context<'_>) -> Vec<FreedBlock> {
        let depth = request.segments.last().map_or(0, |last| last.task_start);
        let task_start = depth * self.layout.settings.hash_block_size;
        let hits = self.layout.rewind_hits(task_start, request.rewind_rate);
        let Some(hits) = hits.filter(|_| request.table.num_reused > task_start) else {
            return Vec::new();
        };
        let positions = |group: &Group| {
            let end = first_read(group, request.table.num_reused).min(*hits.end());
            first_read(group, *hits.start())..end
        };
        self.sparse_blocks(request.path, positions, context)
    }

    /// The evictable states and windows along a path, for each group's `positions`.
    fn sparse_blocks(
        &self,
        path: &[NodeId],
        positions: impl Fn(&Group) -> Range<usize>,
        context: &Context<'_>,
    ) -> Vec<FreedBlock> {
        let (mut freed, mut seen) = (Vec::new(), HashSet::new());
        for (id, group) in self
            .layout
            .cached_groups()
            .filter(|(_, group)| !group.is_dense())
        {
            let Range { start, end } = positions(group);
            let nodes = path.iter().zip(1..).take(self.layout.depth_of(end));
            for (&node, depth) in nodes.skip(self.layout.depth_of(start)) {
                // A block with two keys is found twice.
                if let Some(block) = context.tree.block(Key { node, group: id })
                    && context.blocks.is_evictable(block)
                    && seen.insert(block)
                {
                    freed.push(FreedBlock {
                        end: depth * self.layout.settings.hash_block_size,
                        is_sparse: true,
                        block,
                    });
                }
            }
        }
        freed
    }

    fn is_extra_checkpoint(&self, block: BlockId) -> bool {
        matches!(self.runs.queue_of(block), Queue::ExtraCheckpoint { .. })
    }
}

/// One batch for each of the `queues`, with the blocks that end in its part of the request.
fn into_batches(mut freed: Vec<FreedBlock>, queues: &[(usize, Queue)]) -> Vec<Batch> {
    // Tails are evicted first, and a state before the attention that it depends on.
    freed.sort_by_key(|freed| Reverse((freed.end, freed.is_sparse)));
    let mut freed = freed.into_iter().peekable();
    let batch = |&(start, queue): &(usize, Queue)| {
        let in_segment = std::iter::from_fn(|| freed.next_if(|next| next.end > start));
        let blocks = in_segment.map(|freed| freed.block).collect();
        Batch { queue, blocks }
    };
    queues.iter().rev().map(batch).collect()
}

/// The position of the first block that a hit at `position` reads in a group.
fn first_read(group: &Group, position: usize) -> usize {
    group.needed_by_hit(position, position + 1).start * group.block_size
}

/// The number of the request's first hashes that other prompts have shared.
fn shared_depth(request: &EndedRequest<'_>, tree: &PrefixTree) -> usize {
    let shared = request.segments.iter().rfind(|it| it.class.is_shared());
    // The history mistakes a long document with short questions for one conversation.
    let branch_point = (request.path.iter()).rposition(|&it| tree.is_branch_point(it));
    (shared.map_or(0, |it| it.end)).max(branch_point.map_or(0, |it| it + 1))
}
