//! Which extents are mapped. Those with the fewest blocks in use drain first, and then those with
//! the fewest cached blocks to move. If blocks cannot move, the least valued go first. A block's
//! value is its rank in the eviction order, so an extent with the next two victims is worth 1 + 2.

use std::cmp::Reverse;

use hashbrown::HashSet;

use super::state::{Elastic, Movable};
use crate::blocks::ExtentState::{Draining, Mapped, Mapping, Retiring, Unmapped, Unmapping};
use crate::blocks::{Command, Extents};
use crate::error::{Error, Result, ensure};
use crate::ids::BlockId;
use crate::steps::StepId;

/// An extent with what it would cost to lose. The cheapest sorts first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Ranked {
    is_in_min: bool,
    num_in_use: usize,
    cost_of_cached: usize,
    /// Of equals the last goes first, so that what stays is contiguous and shares its pages.
    extent: Reverse<usize>,
}

impl Elastic<'_> {
    /// Makes an unused pool elastic, with only its first extent mapped.
    pub fn enable(&mut self, extent_size: usize) -> Result<()> {
        let usage = self.pool.blocks().usage();
        let is_unused = usage.in_use + usage.evictable == 0;
        ensure!(
            extent_size > 0 && is_unused && self.state.extents.states().is_empty(),
            InvalidArgument,
            "only an unused fixed pool can become elastic, with at least a block in an extent"
        );
        let num_blocks = usage.empty + 1;
        self.state.extents = Extents::new(num_blocks, extent_size);
        let unmapped = self.state.extents.blocks_of(0).end..num_blocks as BlockId;
        self.pool.start_draining(&[unmapped]);
        Ok(())
    }

    /// Keeps the first `count` extents for last. They share their pages, so an engine's `min` takes
    /// fewer bytes there than it might if it lay anywhere.
    pub fn set_min(&mut self, count: usize) {
        self.state.min_extents = count;
    }

    /// How many extents are mapped or being mapped.
    pub fn num_mapped(&self) -> usize {
        self.state.extents.count(&[Mapped, Mapping])
    }

    /// How many extents are on their way to being unmapped.
    pub fn num_leaving(&self) -> usize {
        self.state.extents.count(&[Draining, Retiring, Unmapping])
    }

    /// Adds up to `count` extents, and returns the commands for those that need mapping.
    pub fn grow(&mut self, count: usize) -> Vec<Command> {
        // A copy may still read the blocks that have moved.
        let most_regained = if self.are_moves_acked() { count } else { 0 };
        let still_mapped = self.state.extents.select(&[Draining, Retiring]);
        let regained: Vec<_> = still_mapped.take(most_regained).collect();
        regained.iter().for_each(|&extent| self.mark_mapped(extent));
        let extents = &mut self.state.extents;
        let unmapped = extents.select(&[Unmapped]);
        let chosen: Vec<_> = unmapped.take(count - regained.len()).collect();
        chosen.iter().map(|&id| extents.issue(id, true)).collect()
    }

    /// Drains the cheapest extents until at most `count` are mapped.
    ///
    /// An extent that is already draining is taken back if another has become cheaper.
    pub fn shrink_to(&mut self, count: usize) {
        if self.state.extents.count(&[Mapped]) <= count && !self.state.is_draining() {
            return;
        }
        let mut ranked: Vec<_> = self.ranked().iter().map(|rank| rank.extent.0).collect();
        if !self.are_moves_acked() {
            // A copy may still read a draining extent, so none can be taken back.
            ranked.retain(|&extent| self.state.extents.states()[extent] == Mapped);
        }
        let num_surplus = (ranked.len() + 1).saturating_sub(count).min(ranked.len());
        let (surplus, staying) = ranked.split_at(num_surplus);
        for &extent in staying {
            if self.state.extents.states()[extent] == Draining {
                self.mark_mapped(extent);
            }
        }
        self.drain(surplus.to_vec());
    }

    /// Drains as many extents as the pool can do without at no loss, down to `count`.
    pub fn trim_to(&mut self, count: usize) {
        let (blocks, extents) = (self.pool.blocks(), &self.state.extents);
        let num_surplus = self.num_mapped().saturating_sub(count);
        let mut room = (blocks.usage().empty).saturating_sub(blocks.num_cached_draining());
        if num_surplus == 0 || room == 0 {
            return;
        }
        let can_move = self.state.movable != Movable::Nothing;
        let mut spare = self.ranked();
        spare.retain(|ranked| {
            let size = extents.blocks_of(ranked.extent.0).len();
            let is_spare = extents.states()[ranked.extent.0] == Mapped
                && !ranked.is_in_min
                && ranked.num_in_use == 0
                && (ranked.cost_of_cached == 0 || can_move)
                && size <= room;
            room -= usize::from(is_spare) * size;
            is_spare
        });
        spare.truncate(num_surplus);
        self.drain(spare.iter().map(|ranked| ranked.extent.0).collect());
    }

    /// The commands for the draining extents that are empty, and that nothing can touch any more.
    ///
    /// An engine that `is_idle` has no step in flight or to come, so only its moves need an
    /// acknowledgement.
    pub fn take_unmaps(&mut self, is_idle: bool) -> Vec<Command> {
        self.evict_unmovable();
        let is_idle = is_idle && self.are_moves_acked();
        let (state, blocks) = (&mut *self.state, self.pool.blocks());
        // A connector can still start to copy an ended request's blocks in the next step.
        let last_step =
            StepId(self.steps.current().0 + u64::from(self.pins.being_copied.is_some()));
        for extent in state.extents.select(&[Draining]).collect::<Vec<_>>() {
            if (state.extents.blocks_of(extent)).all(|block| blocks.is_unmapped(block)) {
                state.extents.set(extent, Retiring);
                state.last_steps.insert(extent, last_step);
            }
        }
        let has_run = |extent: &usize| is_idle || state.last_steps[extent] <= self.steps.acked();
        let mut safe: Vec<_> = state.extents.select(&[Retiring]).filter(has_run).collect();
        if !safe.is_empty() {
            let by_connector = self.pins.being_copied.iter().flatten().copied();
            let being_read = self.tiers.blocks_being_stored().chain(by_connector);
            let extent_size = state.extents.extent_size();
            let busy: HashSet<_> = being_read.map(|id| id as usize / extent_size).collect();
            safe.retain(|extent| !busy.contains(extent));
        }
        let unmap = |extent| state.extents.issue(extent, false);
        safe.into_iter().map(unmap).collect()
    }

    /// Records that every worker has carried out a command, or that none has.
    pub fn complete(&mut self, number: u64, has_succeeded: bool) -> Result<()> {
        let Some(command) = self.state.extents.end(number) else {
            let message = format!("no command numbered {number} is under way");
            return Err(Error::InvalidArgument(message));
        };
        match command.is_map == has_succeeded {
            true => self.mark_mapped(command.extent),
            false => self.state.extents.set(command.extent, Unmapped),
        }
        Ok(())
    }

    fn mark_mapped(&mut self, extent: usize) {
        self.state.extents.set(extent, Mapped);
        self.pool.mark_mapped(self.state.extents.blocks_of(extent));
    }

    fn drain(&mut self, mut chosen: Vec<usize>) {
        let extents = &mut self.state.extents;
        chosen.retain(|&extent| extents.states()[extent] == Mapped);
        let ranges: Vec<_> = chosen.iter().map(|&id| extents.blocks_of(id)).collect();
        self.pool.start_draining(&ranges);
        chosen.iter().for_each(|&id| extents.set(id, Draining));
        self.evict_unmovable();
    }

    /// The mapped and draining extents, without the first, from the cheapest to lose.
    fn ranked(&self) -> Vec<Ranked> {
        let (extents, blocks) = (&self.state.extents, self.pool.blocks());
        let mut values = vec![0; extents.states().len()];
        if self.state.movable == Movable::Nothing {
            let order = self.pool.evictor().order().into_iter().zip(1..);
            for (block, rank) in order.filter(|&(block, _)| blocks.is_on_device(block)) {
                values[block as usize / extents.extent_size()] += rank;
            }
        }
        let rank = |extent| Ranked {
            is_in_min: extent < self.state.min_extents,
            num_in_use: blocks.num_in_use_among(extents.blocks_of(extent)),
            cost_of_cached: values[extent] + blocks.num_evictable_among(extents.blocks_of(extent)),
            extent: Reverse(extent),
        };
        let candidates = extents.select(&[Mapped, Draining]);
        let mut ranked: Vec<_> = candidates.skip(1).map(rank).collect();
        ranked.sort_unstable();
        ranked
    }
}
