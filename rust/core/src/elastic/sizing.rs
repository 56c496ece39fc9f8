//! Which extents are mapped. Those with the fewest blocks in use drain first, and then those whose
//! cached blocks cost least: the fewest to move, or if none can move, the least valued. Each then
//! costs its place in the eviction order, so the next two victims cost 1 + 2, and the tenth 10.

use std::cmp::Reverse;

use hashbrown::{HashMap, HashSet};

use super::moves::{Movable, Moves};
use crate::blocks::{Blocks, Command, ExtentState, Extents};
use crate::clock::{StepClock, StepId};
use crate::config::Layout;
use crate::error::{Error, Result, ensure};
use crate::ids::BlockId;
use crate::pins::Pins;
use crate::requests::Tables;
use crate::store::Store;
use crate::tiers::TierState;

use ExtentState::{Draining, Mapped, Mapping, Retiring, Unmapped, Unmapping};

/// What elastic memory remembers between calls.
#[derive(Default)]
pub struct ElasticState {
    pub(super) extents: Extents,
    pub(crate) moves: Moves,
    /// For each retiring extent, the last step that may touch it.
    last_steps: HashMap<usize, StepId>,
}

impl ElasticState {
    /// Whether an extent or a move waits for a step to be acknowledged, or to carry a patch.
    pub fn awaits_ack(&self, clock: &StepClock) -> bool {
        self.extents.count(&[Retiring]) > 0
            || self.moves.last_step > clock.acked()
            || self.moves.has_patches()
    }

    #[inline]
    pub fn is_draining(&self) -> bool {
        self.extents.count(&[Draining]) > 0
    }

    /// Checks that only mapped extents give blocks, and that no unmapped one has any.
    pub fn check_integrity(&self, blocks: &Blocks) -> Result<()> {
        for (extent, &state) in self.extents.states().iter().enumerate() {
            let mut ids = self.extents.blocks_of(extent);
            ensure!(
                (ids.clone()).all(|block| blocks.is_draining(block) != (state == Mapped))
                    && (matches!(state, Mapped | Draining) || ids.all(|it| blocks.is_unmapped(it))),
                Corrupt,
                "extent {extent} is {state:?}, which disagrees with its blocks"
            );
        }
        Ok(())
    }
}

/// The operations on a cache's extents, from [`Cache::elastic`](crate::Cache::elastic).
///
/// ```
/// # use kvtide_core::{Cache, Layout};
/// let mut cache = Cache::new(Layout::dense(12, 16)?);
/// cache.elastic().enable(4)?;
/// assert_eq!(cache.usage().free(), 3); // The first extent has the null block.
///
/// for map in cache.elastic().grow(2) {
///     cache.elastic().complete(map.number, true)?;
/// }
/// assert_eq!(cache.usage().free(), 11);
///
/// cache.elastic().shrink_to(2);
/// assert_eq!(cache.usage().free(), 7);
/// assert_eq!(cache.elastic().take_unmaps(true)[0].extent, 2);
/// # Ok::<(), kvtide_core::Error>(())
/// ```
pub struct Elastic<'a> {
    pub(crate) state: &'a mut ElasticState,
    pub(crate) layout: &'a Layout,
    pub(crate) store: &'a mut Store,
    pub(crate) tables: &'a mut Tables,
    pub(crate) tiers: &'a TierState,
    pub(crate) pins: &'a Pins,
    pub(crate) clock: &'a StepClock,
}

/// An extent with what it would cost to lose. The cheapest sorts first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Ranked {
    num_in_use: usize,
    cost_of_cached: usize,
    /// Of equals the last goes first, so that what stays is contiguous and shares its pages.
    extent: Reverse<usize>,
}

impl Elastic<'_> {
    /// Makes an unused pool elastic, with only its first extent mapped.
    pub fn enable(&mut self, extent_size: usize) -> Result<()> {
        let usage = self.store.blocks().usage();
        let is_unused = usage.in_use + usage.evictable == 0;
        ensure!(
            extent_size > 0 && is_unused && self.state.extents.states().is_empty(),
            InvalidArgument,
            "only an unused fixed pool can become elastic, with at least a block in an extent"
        );
        let num_blocks = usage.empty + 1;
        self.state.extents = Extents::new(num_blocks, extent_size);
        let unmapped = self.state.extents.blocks_of(0).end..num_blocks as BlockId;
        self.store.start_draining(&[unmapped]);
        Ok(())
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
        let chosen: Vec<_> = extents
            .select(&[Unmapped])
            .take(count - regained.len())
            .collect();
        chosen.iter().map(|&it| extents.issue(it, true)).collect()
    }

    /// Drains the cheapest extents until at most `count` are mapped.
    ///
    /// An extent that is already draining is taken back if another has become cheaper.
    pub fn shrink_to(&mut self, count: usize) {
        if self.state.extents.count(&[Mapped]) <= count && !self.state.is_draining() {
            return;
        }
        let mut ranked: Vec<_> = self.ranked().iter().map(|it| it.extent.0).collect();
        if !self.are_moves_acked() {
            // A copy may still read a draining extent, so none can be taken back.
            ranked.retain(|&it| self.state.extents.states()[it] == Mapped);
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
        let (blocks, extents) = (self.store.blocks(), &self.state.extents);
        let num_surplus = self.num_mapped().saturating_sub(count);
        let mut room = (blocks.usage().empty).saturating_sub(blocks.num_cached_draining());
        if num_surplus == 0 || room == 0 {
            return;
        }
        let can_move = self.state.moves.movable != Movable::Nothing;
        let mut spare = self.ranked();
        spare.retain(|it| {
            let size = extents.blocks_of(it.extent.0).len();
            let is_spare = extents.states()[it.extent.0] == Mapped
                && it.num_in_use == 0
                && (it.cost_of_cached == 0 || can_move)
                && size <= room;
            room -= usize::from(is_spare) * size;
            is_spare
        });
        self.drain(
            spare
                .iter()
                .take(num_surplus)
                .map(|it| it.extent.0)
                .collect(),
        );
    }

    /// The commands for the draining extents that are empty, and that nothing can touch any more.
    ///
    /// An engine that `is_idle` has no step in flight or to come, so only its moves need an
    /// acknowledgement.
    pub fn take_unmaps(&mut self, is_idle: bool) -> Vec<Command> {
        self.evict_unmovable();
        let is_idle = is_idle && self.are_moves_acked();
        let (state, blocks) = (&mut *self.state, self.store.blocks());
        // A connector can still start to copy an ended request's blocks in the next step.
        let last_step =
            StepId(self.clock.current().0 + u64::from(self.pins.being_copied.is_some()));
        for extent in state.extents.select(&[Draining]).collect::<Vec<_>>() {
            if state
                .extents
                .blocks_of(extent)
                .all(|it| blocks.is_unmapped(it))
            {
                state.extents.set(extent, Retiring);
                state.last_steps.insert(extent, last_step);
            }
        }
        let has_run = |it: &usize| is_idle || state.last_steps[it] <= self.clock.acked();
        let mut safe: Vec<_> = state.extents.select(&[Retiring]).filter(has_run).collect();
        if !safe.is_empty() {
            let by_connector = self.pins.being_copied.iter().flatten().copied();
            let being_read = self.tiers.blocks_being_stored().chain(by_connector);
            let extent_size = state.extents.extent_size();
            let busy: HashSet<_> = being_read.map(|it| it as usize / extent_size).collect();
            safe.retain(|extent| !busy.contains(extent));
        }
        safe.iter()
            .map(|&it| state.extents.issue(it, false))
            .collect()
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
        self.store.mark_mapped(self.state.extents.blocks_of(extent));
    }

    fn drain(&mut self, mut chosen: Vec<usize>) {
        let extents = &mut self.state.extents;
        chosen.retain(|&extent| extents.states()[extent] == Mapped);
        let ranges: Vec<_> = chosen.iter().map(|&it| extents.blocks_of(it)).collect();
        self.store.start_draining(&ranges);
        chosen.iter().for_each(|&it| extents.set(it, Draining));
        self.evict_unmovable();
    }

    /// The mapped and draining extents, without the first, from the cheapest to lose.
    fn ranked(&self) -> Vec<Ranked> {
        let (extents, blocks) = (&self.state.extents, self.store.blocks());
        let mut places = vec![0; extents.states().len()];
        if self.state.moves.movable == Movable::Nothing {
            let order = self.store.evictor().order().into_iter().zip(1..);
            for (block, place) in order.filter(|&(block, _)| blocks.is_on_device(block)) {
                places[block as usize / extents.extent_size()] += place;
            }
        }
        let rank = |extent| Ranked {
            num_in_use: blocks.num_in_use_among(extents.blocks_of(extent)),
            cost_of_cached: places[extent] + blocks.num_evictable_among(extents.blocks_of(extent)),
            extent: Reverse(extent),
        };
        let candidates = extents.select(&[Mapped, Draining]);
        let mut ranked: Vec<_> = candidates.skip(1).map(rank).collect();
        ranked.sort_unstable();
        ranked
    }
}
