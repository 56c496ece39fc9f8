//! Starting a request: its hit, what a connector loads for it, and whether it all fits.

use std::mem;

use super::grow::{Growth, NewBlocks};
use super::state::Cache;
use crate::chain::Chain;
use crate::config::{Group, Layout, Prompt, Step};
use crate::error::{Error, Result, ensure};
use crate::history::Found;
use crate::ids::{AdapterId, BlockId, GroupId, NULL_BLOCK, NodeId, ROOT};
use crate::requests::{Row, TableId, UnusedName};
use crate::worker_ops::BlockCopy;

/// What a request needs in order to start, or to go on after it has waited with its blocks.
#[derive(Debug, Default, Clone, Copy)]
pub struct AllocRequest<'a> {
    /// Its first step. A connector loads the tokens between `num_reused` and the step's start.
    pub step: Step,
    /// Its prompt.
    pub prompt: Prompt,
    /// Its adapter, if it has one.
    pub adapter: Option<AdapterId>,
    /// Whether it runs on an older version of that adapter, and so may publish nothing.
    pub is_stale: bool,
    /// The leading tokens to take from the cache. Only a request's first allocation can have any.
    pub num_reused: usize,
    /// Whether the rest of its prefill must fit too. That rest is not allocated.
    pub must_fit: bool,
    /// The number of blocks that must stay free, even after the whole prefill if it `must_fit`.
    pub headroom: usize,
    /// A further number of blocks that must stay free after the first step.
    pub reserved: usize,
    /// The groups that a connector loads in its own time, so that zeroing them would race with it.
    pub unzeroed_groups: &'a [usize],
    /// Whether its blocks must never be replaced by other copies.
    pub skips_dedup: bool,
    /// Whether to leave it out of [`Cache::misses`].
    pub is_uncounted: bool,
}

impl AllocRequest<'_> {
    /// Asks for slots for `num_tokens` tokens, of which the first `num_reused` come from the cache.
    pub fn tokens(num_reused: usize, num_tokens: usize) -> Self {
        Self {
            step: Step::prefill(num_reused, num_tokens),
            num_reused,
            ..Self::default()
        }
    }
}

/// The part of a new row that comes before its first step.
struct RowStart {
    /// The blocks of the hit, which the request shares with others.
    shared: Vec<BlockId>,
    last_block: LastBlock,
}

/// The origin of the block that a row's first step continues.
#[derive(PartialEq)]
enum LastBlock {
    /// The step starts on a boundary, or the block is allocated like any other.
    Ordinary,
    /// The hit ends inside the last shared block, so the request gets a copy to write to.
    Copied,
    /// A connector loads a state, into a column that the step may not need.
    Loaded,
}

impl Cache {
    /// Allocates all that is asked for or nothing, and returns what each row has after the hit.
    ///
    /// The first call opens the request's table. It finds the reused prefix afresh from `chain`, so
    /// a lookup that has gone stale gives an error and never a wrong block.
    ///
    /// ```
    /// # use kvtide_core::{AllocRequest, Cache, Error, Layout};
    /// let mut cache = Cache::new(Layout::dense(4, 16)?);
    /// let new_blocks = cache.allocate("a", &AllocRequest::tokens(0, 20), &[])?;
    /// assert!(new_blocks.iter().eq([[1, 2]]));
    ///
    /// let refusal = cache.allocate("b", &AllocRequest::tokens(0, 20), &[]).err();
    /// assert_eq!(refusal, Some(Error::OutOfBlocks { needed: 2, available: 1 }));
    /// assert!(!cache.contains("b"));
    /// # Ok::<(), Error>(())
    /// ```
    #[inline(always)]
    pub fn allocate(
        &mut self,
        request: &str,
        asked: &AllocRequest<'_>,
        chain: &(impl Chain + ?Sized),
    ) -> Result<NewBlocks<'_>> {
        let id = loop {
            let opened = match self.tables.find(request) {
                Ok(id) => self.resume(id, asked),
                Err(name) if asked.step.start > 0 => self.open_on_hit(name, asked, chain),
                Err(name) => (self.require_room(asked, Extra::default(), |_| RowSize::default()))
                    .and_then(|()| self.open_table(name, asked, chain)),
            };
            match opened {
                Ok(id) => break id,
                Err(refusal) => self.make_room(false, refusal)?,
            }
        };
        if let Some(admission) = &mut self.admission {
            admission.on_start(&self.layout, request, id, asked.num_reused);
        }
        let num_loaded = self.tiers.loads.release(request, &mut self.pool);
        self.tables[id].num_loaded += num_loaded.min(asked.num_reused);
        if let Some(disk) = &mut self.disk {
            disk.on_start(request, asked.num_reused);
        }
        self.dequeue(request);
        self.dedup.on_allocate(id, asked.skips_dedup);
        let table = &mut self.tables[id];
        (table.prompt, table.adapter) = (asked.prompt, asked.adapter);
        table.is_stale |= asked.is_stale;
        table.is_near_capacity = self.layout.is_near_capacity(asked.step.length);
        Ok(self.grow(id, &asked.step, asked.unzeroed_groups))
    }

    /// Frees the blocks of loads, if they may be why a request was refused. Otherwise it refuses.
    #[cold]
    pub(super) fn make_room(&mut self, is_running: bool, refusal: Error) -> Result<()> {
        let outcome = (self.tiers.loads).give_way(is_running, refusal, &mut self.pool);
        outcome.inspect_err(|refusal| self.step.note_refusal(is_running, refusal))
    }

    /// How many tokens of a request's hit were loaded from a tier for it.
    pub fn num_loaded(&self, request: &str) -> Result<usize> {
        Ok(self.tables[self.tables.require(request)?].num_loaded)
    }

    /// How many more blocks than now a request will use at most, on its way to the end of `step`
    /// in chunks of any size. The request need not have been allocated.
    pub fn blocks_to_finish(&self, request: &str, step: &Step) -> usize {
        let table = self.tables.find(request).ok().map(|it| &self.tables[it]);
        let prompt = table.map(|table| table.prompt).unwrap_or_default();
        let each = self.layout.groups.iter().enumerate().map(|(id, group)| {
            let size = table.map(|table| RowSize::of(group, &table.rows[id]));
            (size.unwrap_or_default()).blocks_to_peak(&self.layout, group, step, &prompt)
        });
        each.sum()
    }

    /// Whether a request has been allocated and not yet freed.
    pub fn contains(&self, request: &str) -> bool {
        self.tables.find(request).is_ok()
    }

    /// A request's row of blocks in each group.
    pub fn blocks(&self, request: &str) -> Result<Vec<&[BlockId]>> {
        let rows = &self.tables[self.tables.require(request)?].rows;
        Ok(rows.iter().map(|row| &row.blocks[..]).collect())
    }

    /// The length of a request's longest row of blocks, or 0 if it has no table.
    pub fn table_length(&self, request: &str) -> usize {
        let rows = self.tables.find(request).map(|id| &self.tables[id].rows);
        (rows.into_iter().flatten().map(|row| row.blocks.len()).max()).unwrap_or(0)
    }

    #[inline(never)]
    fn resume(&mut self, id: TableId, asked: &AllocRequest<'_>) -> Result<TableId> {
        ensure!(
            asked.num_reused == 0,
            InvalidArgument,
            "request {:?} is already allocated, so it cannot reuse a prefix",
            self.tables[id].name()
        );
        self.trim_table(id, asked.step.num_confirmed, false);
        let (groups, rows) = (&self.layout.groups, &self.tables[id].rows);
        let extra = Extra {
            num_own: self.num_states_to_move(id, &asked.step),
            ..Extra::default()
        };
        self.require_room(asked, extra, |it| RowSize::of(&groups[it], &rows[it]))?;
        self.elastic.forget_patches(id);
        Ok(id)
    }

    /// Opens the table of a request that fits. It is the last part of a start that can fail,
    /// and the first that changes the cache.
    #[inline(always)]
    fn open_table(
        &mut self,
        name: UnusedName<'_>,
        asked: &AllocRequest<'_>,
        chain: &(impl Chain + ?Sized),
    ) -> Result<TableId> {
        match self.history {
            None => Ok(self.tables.open(name)),
            Some(_) => self.open_with_history(name, asked, chain),
        }
    }

    #[inline(never)]
    fn open_with_history(
        &mut self,
        name: UnusedName<'_>,
        asked: &AllocRequest<'_>,
        chain: &(impl Chain + ?Sized),
    ) -> Result<TableId> {
        let (length, reused) = (asked.step.length, asked.num_reused);
        let reusable = self.layout.longest_reusable(length).max(reused);
        let (mut hit, mut cached) = (reused, reused);
        let is_stalled = self.pool.is_stalled();
        if self.layout.groups.len() > 1 || is_stalled {
            let path = self.path(chain, reusable, length)?;
            cached = cached.max(path.longest_shared());
            if is_stalled {
                hit = hit.max(path.hit_length());
            }
        }
        let found = Found {
            length,
            hit,
            not_loaded: hit - reused,
            cached,
            reusable,
            is_counted: !asked.is_uncounted,
        };
        let history = self.history.as_mut().expect("the caller has checked");
        history.on_losses(mem::take(&mut self.pool.losses));
        let comparison = history.compare(&self.layout, chain, found)?;

        let (request, id) = (name.name, self.tables.open(name));
        let outcome = history.on_start(&self.layout, request, id, comparison);
        if let Some(estimates) = &mut self.lru_estimates {
            let usage = self.tiers.usage_without_loads(self.pool.blocks());
            estimates.on_start((&self.layout, usage), id, chain, found);
        }
        let (evictor, context) = self.pool.evictor_mut();
        evictor.on_start(history, outcome, &context);
        Ok(id)
    }

    /// Opens a table that starts with a hit or a load. Every group's hit gets its references before
    /// any block is allocated, so that one group cannot evict another's hit.
    #[inline(never)]
    fn open_on_hit(
        &mut self,
        name: UnusedName<'_>,
        asked: &AllocRequest<'_>,
        chain: &(impl Chain + ?Sized),
    ) -> Result<TableId> {
        let (starts, last_node) = self.row_starts(asked, chain)?;
        let shared = || starts.iter().flat_map(RowStart::blocks);
        let owns_last = |it: &&RowStart| it.last_block != LastBlock::Ordinary;
        let extra = Extra {
            num_own: starts.iter().filter(owns_last).count(),
            num_evictable: (shared().filter(|&it| self.pool.blocks().is_evictable(it))).count(),
            num_stored: self.pool.copies().map_or(0, |copies| {
                shared().filter(|&block| copies.is_stored(block)).count()
            }),
        };
        let room = self.require_room(asked, extra, |it| starts[it].size());
        if let Err(Error::AwaitsCopies { .. }) = room {
            // Storing the request's own hit would make no room for it.
            (shared().rev()).for_each(|block| self.pool.copies_mut().renew(block));
        }
        room?;

        let id = self.open_table(name, asked, chain)?;
        shared().for_each(|block| self.pool.incref(block));
        self.pool.move_node_ref(ROOT, last_node);
        let table = &mut self.tables[id];
        (table.num_reused, table.num_published) = (asked.num_reused, asked.num_reused);
        table.last_node = last_node;
        for ((row, group), start) in table.rows.iter_mut().zip(&self.layout.groups).zip(starts) {
            row.blocks.extend(start.shared);
            if group.is_state() {
                row.states.record_end(group, asked.step.start);
            }
            if start.last_block == LastBlock::Ordinary {
                continue;
            }
            let own = self.pool.alloc();
            if start.last_block == LastBlock::Copied {
                self.pool.incref(own);
                self.pending.copies.push(BlockCopy {
                    source: row.blocks.pop().expect("the hit ends in a block"),
                    destination: own,
                });
            }
            row.blocks.push(own);
        }
        if self.layout.has_extra_checkpoints() {
            self.promote_checkpoint(id, asked.num_reused);
        }
        Ok(id)
    }

    /// The start of each row, and the node where the hit ends.
    fn row_starts(
        &self,
        asked: &AllocRequest<'_>,
        chain: &(impl Chain + ?Sized),
    ) -> Result<(Vec<RowStart>, NodeId)> {
        let (hit, Step { start, length, .. }) = (asked.num_reused, asked.step);
        ensure!(
            hit <= start && start <= asked.step.end,
            InvalidArgument,
            "cannot reuse {hit} tokens for a request of {}",
            asked.step.end
        );
        let is_partial = !hit.is_multiple_of(self.layout.common_boundary);
        ensure!(
            !is_partial || hit == start,
            InvalidArgument,
            "a load cannot start inside a block, as it would after a hit of {hit} tokens"
        );
        // The block that a partial hit ends in may be published under a longer prefix.
        let max_tokens = match is_partial {
            true => hit.max(length.saturating_sub(1)),
            false => hit,
        };
        let path = self.path(chain, max_tokens, length)?.on_device();
        // After a connector has loaded a whole prompt, the engine computes its last token again.
        let is_whole = start == length && length == asked.prompt.num_tokens && hit < start;
        let goes_back = is_whole && self.layout.state_block_size.is_none();
        let row_start = |(id, group): (GroupId, &Group)| {
            let outgrown = group.outgrown(start - usize::from(goes_back), &asked.prompt);
            let first_column = if outgrown.start == 0 { outgrown.end } else { 0 };
            let shared = match group.is_cached {
                true => path.row(id, hit, first_column)?,
                false => vec![NULL_BLOCK; first_column],
            };
            let last_block = match () {
                () if group.is_state() && start > hit => LastBlock::Loaded,
                () if group.is_cached && !group.is_boundary(hit) => LastBlock::Copied,
                () => LastBlock::Ordinary,
            };
            Some(RowStart { shared, last_block })
        };
        let is_on_path = hit <= path.num_tokens() && hit == self.layout.align_down(hit);
        let starts = is_on_path.then(|| self.layout.numbered_groups().map(row_start).collect());
        let Some::<Vec<_>>(starts) = starts.flatten() else {
            let (wanted, cached) = (hit, self.lookup(chain, hit, length)?.num_tokens);
            return Err(Error::PrefixNotCached { wanted, cached });
        };

        // Copies are made before the step runs, and a state is read as soon as the step starts.
        let reads_too_early = |(group, start): (&Group, &RowStart)| {
            let is_read_early = group.is_state() || start.last_block == LastBlock::Copied;
            let is_unwritten = |block| self.step.unwritten.contains(block);
            match group.same_step_hits {
                true => is_read_early && start.shared.last().is_some_and(is_unwritten),
                false => start.shared.iter().any(is_unwritten),
            }
        };
        if self.layout.groups.iter().zip(&starts).any(reads_too_early) {
            return Err(Error::NotYetWritten);
        }
        Ok((starts, path.node_at(hit)))
    }

    /// Refuses unless the request fits with rows of these sizes, and `extra` blocks besides.
    #[inline(always)]
    fn require_room(
        &self,
        asked: &AllocRequest<'_>,
        extra: Extra,
        size_of_row: impl Fn(usize) -> RowSize,
    ) -> Result<()> {
        let (layout, AllocRequest { step, prompt, .. }) = (&self.layout, asked);
        let (mut for_step, mut for_prefill) = (0_usize, 0_usize);
        for (id, group) in layout.groups.iter().enumerate() {
            let size = size_of_row(id);
            let growth = Growth::plan(
                layout,
                group,
                size.length,
                size.num_speculative,
                step,
                prompt,
            );
            for_step = for_step.saturating_add(growth.num_blocks());
            if asked.must_fit && step.end < step.length {
                let rest = Step::prefill(step.start, step.length);
                let to_peak = size.blocks_to_peak(layout, group, &rest, prompt);
                for_prefill = for_prefill.saturating_add(to_peak);
            }
        }
        let at_peak = for_step.saturating_add(asked.reserved).max(for_prefill);
        let besides = extra.num_own + extra.num_evictable + self.tiers.loads.num_promised();
        let needed = at_peak.saturating_add(besides);
        (self.pool).require_free(needed.saturating_add(asked.headroom))?;
        let num_queued = self.tiers.loads.num_queued();
        (self.pool).require_ready(for_step + extra.num_own + extra.num_stored + num_queued)
    }
}

/// The free blocks that a starting request takes, besides those that its rows grow by.
#[derive(Default, Clone, Copy)]
struct Extra {
    /// Blocks that it allocates, for copies and loaded states.
    num_own: usize,
    /// Blocks of its hit that are evictable.
    num_evictable: usize,
    /// Those of them that a tier has a copy of, and that so count as ready.
    num_stored: usize,
}

impl RowStart {
    fn blocks(&self) -> impl DoubleEndedIterator<Item = BlockId> {
        let blocks = self.shared.iter().copied();
        blocks.filter(|&block| block != NULL_BLOCK)
    }

    fn size(&self) -> RowSize {
        let num_loaded = usize::from(self.last_block == LastBlock::Loaded);
        RowSize {
            length: self.shared.len() + num_loaded,
            num_in_use: self.blocks().count() + num_loaded,
            num_speculative: 0,
        }
    }
}

/// The counts of a row, which may not exist yet.
#[derive(Default)]
struct RowSize {
    length: usize,
    num_in_use: usize,
    num_speculative: usize,
}

impl RowSize {
    fn of(group: &Group, row: &Row) -> Self {
        let length = row.blocks.len();
        Self {
            length,
            // Only a group with a limit has gaps that leave room for later blocks.
            num_in_use: (group.max_blocks_per_request).map_or(length, |_| row.in_use().count()),
            num_speculative: row.num_speculative,
        }
    }

    /// How many more blocks the row will have at most, on its way to the end of `rest`.
    fn blocks_to_peak(
        &self,
        layout: &Layout,
        group: &Group,
        rest: &Step,
        prompt: &Prompt,
    ) -> usize {
        let num_new = (group.needed_by_step(rest, prompt).end).saturating_sub(self.length);
        let has_checkpoint = layout.detached_stride(group).is_some() && !rest.is_decode();
        let limit = group.max_blocks_per_request.unwrap_or(usize::MAX);
        (num_new.saturating_add(usize::from(has_checkpoint)))
            .min(limit.saturating_sub(self.num_in_use))
    }
}
