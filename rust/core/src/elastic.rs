//! Growing and shrinking an elastic pool. The cache chooses extents, and the engine maps them.
//!
//! To shrink, extents are ranked by `(blocks in use, eviction cost)`, and the lowest drain first.
//! An extent's eviction cost is the sum of its evictable blocks' places in the eviction order. So
//! of two extents with nothing in use, one that holds the next two victims costs 1 + 2 and drains
//! before one that holds only the tenth.

use std::cmp::Reverse;

use crate::blocks::{Blocks, Command, ExtentState, Extents};
use crate::clock::StepClock;
use crate::error::{Error, Result, ensure};
use crate::ids::BlockId;
use crate::store::Store;

use ExtentState::{Draining, Mapped, Mapping, Retiring, Unmapped, Unmapping};

/// What elastic memory remembers between calls.
#[derive(Default)]
pub struct ElasticState {
    extents: Extents,
    awaits_ack: bool,
}

impl ElasticState {
    /// Whether an extent waits for a step to be acknowledged.
    pub fn awaits_ack(&self) -> bool {
        self.awaits_ack
    }

    /// Checks that only mapped extents give blocks, and that no unmapped one has a block in use.
    pub fn check_integrity(&self, blocks: &Blocks) -> Result<()> {
        for (extent, &state) in self.extents.states().iter().enumerate() {
            let ids = self.extents.blocks_of(extent);
            ensure!(
                (ids.clone()).all(|block| blocks.is_draining(block) != (state == Mapped))
                    && (matches!(state, Mapped | Draining) || blocks.num_in_use_among(ids) == 0),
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
    pub(crate) store: &'a mut Store,
    pub(crate) clock: &'a StepClock,
}

/// An extent with what it would cost to lose. The cheapest sorts first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Ranked {
    num_in_use: usize,
    eviction_cost: u64,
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
        self.count(|it| matches!(it, Mapped | Mapping(_)))
    }

    /// How many extents are on their way to being unmapped.
    pub fn num_leaving(&self) -> usize {
        self.count(|it| matches!(it, Draining | Retiring(_) | Unmapping(_)))
    }

    /// Adds up to `count` extents, and returns the commands for those that need mapping.
    pub fn grow(&mut self, count: usize) -> Vec<Command> {
        let still_mapped = (self.state.extents).select(|it| matches!(it, Draining | Retiring(_)));
        let regained = still_mapped.into_iter().take(count);
        let count = count - regained.map(|extent| self.mark_mapped(extent)).count();
        let extents = &mut self.state.extents;
        let chosen = extents.select(|it| it == Unmapped).into_iter().take(count);
        chosen.map(|extent| extents.issue(extent, true)).collect()
    }

    /// Drains the cheapest extents until at most `count` are mapped.
    ///
    /// An extent that is already draining is taken back if another has become cheaper.
    pub fn shrink_to(&mut self, count: usize) {
        let ranked: Vec<_> = self.ranked().iter().map(|it| it.extent.0).collect();
        let num_surplus = (ranked.len() + 1).saturating_sub(count).min(ranked.len());
        let (surplus, staying) = ranked.split_at(num_surplus);
        for &extent in staying {
            if self.state.extents.states()[extent] == Draining {
                self.mark_mapped(extent);
            }
        }
        self.drain(surplus.to_vec());
    }

    /// Drains extents that have only empty blocks, while more than `count` are mapped.
    pub fn trim_to(&mut self, count: usize) {
        let num_surplus = self.num_mapped().saturating_sub(count);
        let ranked = self.ranked().into_iter();
        let unused = ranked.filter(|it| it.num_in_use == 0 && it.eviction_cost == 0);
        self.drain(unused.take(num_surplus).map(|it| it.extent.0).collect());
        (self.store).prefer_full_extents(self.state.extents.extent_size());
    }

    /// The commands for the draining extents that no request uses and no step can touch any more.
    ///
    /// An engine that `is_idle` has no step in flight, so it needs no acknowledgement.
    pub fn take_unmaps(&mut self, is_idle: bool) -> Vec<Command> {
        let (extents, current) = (&mut self.state.extents, self.clock.current());
        let finished = if is_idle { current } else { self.clock.acked() };
        for extent in extents.select(|it| it == Draining) {
            if (self.store.blocks()).num_in_use_among(extents.blocks_of(extent)) == 0 {
                extents.set(extent, Retiring(current));
            }
        }
        let safe = extents.select(|it| matches!(it, Retiring(last) if last <= finished));
        let commands = (safe.into_iter().map(|it| extents.issue(it, false))).collect();
        self.state.awaits_ack = self.count(|it| matches!(it, Retiring(_))) > 0;
        commands
    }

    /// Records that every worker has carried out a command, or that none has.
    pub fn complete(&mut self, number: u64, has_succeeded: bool) -> Result<()> {
        let Some(command) = self.state.extents.pending(number) else {
            let message = format!("no command numbered {number} is under way");
            return Err(Error::InvalidArgument(message));
        };
        match command.is_map == has_succeeded {
            true => self.mark_mapped(command.extent),
            false => self.state.extents.set(command.extent, Unmapped),
        }
        Ok(())
    }

    fn count(&self, is_counted: fn(ExtentState) -> bool) -> usize {
        let states = self.state.extents.states().iter();
        states.filter(|&&it| is_counted(it)).count()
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
    }

    /// The mapped and draining extents, without the first, from the cheapest to lose.
    fn ranked(&self) -> Vec<Ranked> {
        let extents = &self.state.extents;
        let mut scores = vec![0; extents.states().len()];
        for (block, place) in self.store.eviction_order().into_iter().zip(1..) {
            scores[block as usize / extents.extent_size()] += place;
        }
        let rank = |extent| Ranked {
            num_in_use: (self.store.blocks()).num_in_use_among(extents.blocks_of(extent)),
            eviction_cost: scores[extent],
            extent: Reverse(extent),
        };
        let candidates = extents.select(|it| matches!(it, Mapped | Draining));
        let mut ranked: Vec<_> = candidates.into_iter().skip(1).map(rank).collect();
        ranked.sort_unstable();
        ranked
    }
}
