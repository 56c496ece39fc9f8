//! Admitting a request: its hit, what a connector loads for it, and whether it all fits.

use super::Cache;
use super::grow::{Growth, NewBlocks};
use super::lookup::Path;
use crate::error::ensure;
use crate::tables::{Row, UnusedName};
use crate::tree::{NodeId, ROOT};
use crate::{BlockId, Chain, Error, Group, Layout, NULL_BLOCK, Prompt, Result, Step};

/// What a request needs to start, or to go on after a pause.
#[derive(Debug, Default, Clone, Copy)]
pub struct Demand<'a> {
    /// Its first step. The engine loads the tokens between `num_reused` and the step's start.
    pub step: Step,
    /// Its prompt.
    pub prompt: Prompt,
    /// Leading tokens to take from the cache. Only a request's first allocation can.
    pub num_reused: usize,
    /// Refuse unless the rest of its prefill would fit too. That is not allocated.
    pub must_fit: bool,
    /// Refuse unless this many blocks would stay available, also after `must_fit`.
    pub headroom: usize,
    /// Refuse unless this many more would stay available after the step.
    pub reserved: usize,
    /// Groups that a load fills in its own time, so that zeroing them would race with it.
    pub unzeroed_groups: &'a [usize],
    /// Never merge its blocks with other copies.
    pub keeps_own_blocks: bool,
    /// Leave it out of [`Cache::misses`].
    pub is_uncounted: bool,
}

impl Demand<'_> {
    /// Slots for `num_tokens` tokens, the first `num_reused` from the cache, on no further terms.
    pub fn tokens(num_reused: usize, num_tokens: usize) -> Self {
        Self {
            step: Step::prefill(num_reused, num_tokens),
            num_reused,
            ..Self::default()
        }
    }
}

/// What a row starts from.
struct Seed {
    shared: Vec<BlockId>,
    last: Last,
}

/// Where the block comes from that a row's first step continues.
#[derive(PartialEq)]
enum Last {
    /// The step starts on a boundary, or the block is taken like any other.
    Untouched,
    /// The hit ends inside the last shared block, which the request would overwrite.
    Copied,
    /// The engine loads a state, into a column that the step may not need.
    Loaded,
}

impl Cache {
    /// Meets `demand` whole or not at all, and returns what each row has gained after the hit.
    ///
    /// The first call opens the request's table. It finds the reused prefix afresh from `chain`,
    /// so a lookup that has gone stale is an error and never a wrong block.
    #[inline(always)]
    pub fn allocate(
        &mut self,
        request: &str,
        demand: &Demand<'_>,
        chain: &(impl Chain + ?Sized),
    ) -> Result<NewBlocks<'_>> {
        let place = match self.tables.find(request) {
            Ok(place) => self.resume(place, demand),
            Err(name) => self.open(name, demand, chain),
        };
        let place = place.inspect_err(|error| self.extents.note_refusal(error))?;
        if !self.pool.claims.waiting.is_empty() {
            self.dismiss(request);
        }
        let table = &mut self.tables[place];
        (table.prompt, table.keeps_own_blocks) = (demand.prompt, demand.keeps_own_blocks);
        table.is_cramped = self.layout.is_cramped(demand.step.length);
        Ok(self.grow(place, &demand.step, demand.unzeroed_groups))
    }

    /// How many more blocks than now the request will hold at most, on its way to the end of
    /// `step` in chunks of any size. It may hold none yet.
    pub fn blocks_to_finish(&self, request: &str, step: &Step) -> usize {
        let table = self.tables.find(request).ok().map(|it| &self.tables[it]);
        let prompt = table.map(|table| table.prompt).unwrap_or_default();
        let each = self.layout.groups.iter().enumerate().map(|(id, group)| {
            let shape = table.map(|table| Shape::of(group, &table.rows[id]));
            shape
                .unwrap_or_default()
                .to_peak(&self.layout, group, step, &prompt)
        });
        each.sum()
    }

    #[inline(always)]
    fn open(
        &mut self,
        name: UnusedName<'_>,
        demand: &Demand<'_>,
        chain: &(impl Chain + ?Sized),
    ) -> Result<usize> {
        if demand.step.start > 0 {
            return self.open_on_hit(name, demand, chain);
        }
        self.check_room(demand, 0, |_| Shape::default())?;
        self.open_table(name, demand, chain)
    }

    /// The last thing that can fail in an admission, and the first that changes the cache.
    #[inline(always)]
    fn open_table(
        &mut self,
        name: UnusedName<'_>,
        demand: &Demand<'_>,
        chain: &(impl Chain + ?Sized),
    ) -> Result<usize> {
        match self.pool.history {
            None => Ok(self.tables.open(name)),
            Some(_) => self.open_with_history(name, demand, chain),
        }
    }

    #[inline(never)]
    fn resume(&mut self, place: usize, demand: &Demand<'_>) -> Result<usize> {
        ensure!(
            demand.num_reused == 0,
            InvalidArgument,
            "request {:?} is already allocated, so it cannot reuse a prefix",
            self.tables[place].name()
        );
        self.trim_table(place, demand.step.num_settled);
        let rows = &self.tables[place].rows;
        let num_saved = self.num_states_to_save(place, &demand.step);
        let groups = &self.layout.groups;
        self.check_room(demand, num_saved, |id| Shape::of(&groups[id], &rows[id]))?;
        Ok(place)
    }

    /// Every group's hit is held before any block is taken, so that one group cannot evict
    /// another's.
    #[inline(never)]
    fn open_on_hit(
        &mut self,
        name: UnusedName<'_>,
        demand: &Demand<'_>,
        chain: &(impl Chain + ?Sized),
    ) -> Result<usize> {
        let (seeds, tip) = self.seeds(demand, chain)?;
        let shared = || seeds.iter().flat_map(Seed::blocks);
        let num_idle = shared().filter(|&block| self.pool.refs(block) == 0).count();
        let num_own = seeds.iter().filter(|it| it.last != Last::Untouched).count();
        self.check_room(demand, num_idle + num_own, |id| seeds[id].shape())?;

        let place = self.open_table(name, demand, chain)?;
        shared().for_each(|block| self.pool.retain(block));
        self.pool.move_pin(ROOT, tip);
        let table = &mut self.tables[place];
        (table.num_reused, table.num_published) = (demand.num_reused, demand.num_reused);
        table.tip = tip;
        for ((row, group), seed) in table.rows.iter_mut().zip(&self.layout.groups).zip(seeds) {
            row.blocks.extend(seed.shared);
            if group.is_state() {
                row.states.record_arrival(group, demand.step.start);
            }
            if seed.last == Last::Untouched {
                continue;
            }
            let own = self.pool.take();
            if seed.last == Last::Copied {
                self.pool.retain(own);
                let source = row.blocks.pop().expect("the hit ends in a block");
                self.orders.copies.push((source, own));
            }
            row.blocks.push(own);
        }
        Ok(place)
    }

    fn seeds(
        &self,
        demand: &Demand<'_>,
        chain: &(impl Chain + ?Sized),
    ) -> Result<(Vec<Seed>, NodeId)> {
        let (hit, Step { start, length, .. }) = (demand.num_reused, demand.step);
        ensure!(
            hit <= start && start <= demand.step.end,
            InvalidArgument,
            "cannot reuse {hit} tokens for a request of {}",
            demand.step.end
        );
        let is_inside = !hit.is_multiple_of(self.layout.common_boundary);
        ensure!(
            !is_inside || hit == start,
            InvalidArgument,
            "a load cannot start inside a block, as it would after a hit of {hit} tokens"
        );
        // The block that the hit ends in may be published further on.
        let reach = match is_inside {
            true => hit.max(length.saturating_sub(1)),
            false => hit,
        };
        let path = Path::find(self, chain, reach, length)?;
        // After a load of a whole prompt the engine goes back over its last token.
        let is_whole = start == length && length == demand.prompt.num_tokens && hit < start;
        let first_computed = start - usize::from(is_whole && self.layout.state_size.is_none());
        let seed = |(id, group): (u16, &Group)| {
            let outgrown = group.outgrown(first_computed, &demand.prompt);
            let first_column = if outgrown.start == 0 { outgrown.end } else { 0 };
            let shared = match group.is_cached {
                true => path.row(id, hit, first_column)?,
                false => vec![NULL_BLOCK; first_column],
            };
            let last = match () {
                () if group.is_state() && start > hit => Last::Loaded,
                () if group.is_cached && !group.is_boundary(hit) => Last::Copied,
                () => Last::Untouched,
            };
            Some(Seed { shared, last })
        };
        let is_on_path = hit <= path.num_tokens() && hit == self.layout.align_down(hit);
        let seeds = is_on_path.then(|| self.layout.numbered_groups().map(seed).collect());
        let Some::<Vec<_>>(seeds) = seeds.flatten() else {
            let (wanted, cached) = (hit, self.lookup(chain, hit, length)?.num_tokens);
            return Err(Error::PrefixNotCached { wanted, cached });
        };

        // Copies are made before the step runs, and a state is read as soon as it starts.
        let is_unwritten = |(group, seed): (&Group, &Seed)| {
            let is_read_early = group.is_state() || seed.last == Last::Copied;
            let is_fresh = |block| self.fresh.contains(block);
            match group.same_step_hits {
                true => is_read_early && seed.shared.last().is_some_and(is_fresh),
                false => seed.shared.iter().any(is_fresh),
            }
        };
        if self.layout.groups.iter().zip(&seeds).any(is_unwritten) {
            return Err(Error::NotYetWritten);
        }
        Ok((seeds, path.node_at(hit)))
    }

    /// Whether `demand` fits for rows of these shapes, and `num_extra` blocks besides.
    #[inline(always)]
    fn check_room(
        &self,
        demand: &Demand<'_>,
        num_extra: usize,
        shape_of: impl Fn(usize) -> Shape,
    ) -> Result<()> {
        let Demand { step, prompt, .. } = demand;
        let (mut for_step, mut for_prefill) = (demand.reserved, 0_usize);
        for (id, group) in self.layout.groups.iter().enumerate() {
            let shape = shape_of(id);
            let growth = Growth::plan(
                &self.layout,
                group,
                shape.length,
                shape.num_scratch,
                step,
                prompt,
            );
            for_step = for_step.saturating_add(growth.num_blocks());
            if demand.must_fit && step.end < step.length {
                let rest = Step::prefill(step.start, step.length);
                for_prefill =
                    for_prefill.saturating_add(shape.to_peak(&self.layout, group, &rest, prompt));
            }
        }
        let besides = num_extra.saturating_add(demand.headroom);
        self.require_available(for_step.max(for_prefill).saturating_add(besides))
    }
}

impl Seed {
    fn blocks(&self) -> impl Iterator<Item = BlockId> {
        let blocks = self.shared.iter().copied();
        blocks.filter(|&block| block != NULL_BLOCK)
    }

    fn shape(&self) -> Shape {
        let num_loaded = usize::from(self.last == Last::Loaded);
        Shape {
            length: self.shared.len() + num_loaded,
            num_held: self.blocks().count() + num_loaded,
            num_scratch: 0,
        }
    }
}

/// What counting needs to know of a row.
#[derive(Default)]
struct Shape {
    length: usize,
    num_held: usize,
    num_scratch: usize,
}

impl Shape {
    fn of(group: &Group, row: &Row) -> Self {
        let length = row.blocks.len();
        Self {
            length,
            // Only these groups have gaps that they will fill again.
            num_held: group.max_held.map_or(length, |_| row.held().count()),
            num_scratch: row.num_scratch,
        }
    }

    fn to_peak(&self, layout: &Layout, group: &Group, rest: &Step, prompt: &Prompt) -> usize {
        let num_columns = group.needed_by_step(rest, prompt).end;
        let room = group.max_held.unwrap_or(usize::MAX);
        let has_checkpoint = layout.detached_stride(group).is_some() && !rest.is_decode();
        let num_new = num_columns.saturating_sub(self.length);
        (num_new.saturating_add(usize::from(has_checkpoint)))
            .min(room.saturating_sub(self.num_held))
    }
}
