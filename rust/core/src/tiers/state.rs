//! The tiers' interface: [`TierState`] for the rest of the core, and [`Tiers`] for an engine.

use super::loads::{LoadStatus, Loads};
use super::transfers::{Transfer, Transfers};
use crate::admission::Seconds;
use crate::blocks::{Blocks, Usage};
use crate::cache::StepInProgress;
use crate::chain::Chain;
use crate::config::{Layout, Tier};
use crate::error::{Error, Result};
use crate::ids::{BlockId, Key};
use crate::index::Path;
use crate::pool::Pool;

/// A prefetch walks the tree, so not every step tries one.
const SECONDS_BETWEEN_PREFETCHES: Seconds = 0.1;

/// What a tier holds, and how much has been copied so far.
#[derive(Debug, Clone, Copy)]
pub struct TierStats {
    /// The tier's blocks. Those in use are copies of what the device has too.
    pub usage: Usage,
    /// How many blocks have been sent from the device.
    pub num_stored: u64,
    /// How many blocks have been sent to the device.
    pub num_loaded: u64,
}

#[derive(Default)]
pub struct TierState {
    pub loads: Loads,
    pub(super) transfers: Transfers,
    /// The most blocks that a step can take.
    pub(super) step_blocks: usize,
    pub(super) steps_in_flight: usize,
    /// Whether every evictable block is to be stored, since the device is about to be emptied.
    pub(super) is_flushing: bool,
    next_prefetch: Seconds,
}

impl TierState {
    /// The usual time to load one block from a tier.
    pub fn time_to_load(&self, tier: Tier) -> Seconds {
        self.transfers.block_bytes / tier.bandwidth().end
    }

    /// The device blocks that stores read. They can be reused, but not unmapped.
    pub fn blocks_being_stored(&self) -> impl Iterator<Item = BlockId> {
        self.transfers.stores().map(|copy| copy.source)
    }

    /// The blocks that loads and transfers hold a reference to.
    pub fn blocks(&self) -> impl Iterator<Item = BlockId> {
        let stored_to = self.transfers.stores().map(|copy| copy.destination);
        let loading = (self.transfers.loads()).flat_map(|copy| [copy.source, copy.destination]);
        stored_to.chain(loading).chain(self.loads.blocks())
    }

    /// The number of references that loads hold, to blocks on the device or in a tier.
    pub fn num_held_by_loads(&self) -> usize {
        self.loads.blocks().count()
    }

    /// The device's usage, with the blocks that only a load holds counted as evictable.
    pub fn usage_without_loads(&self, blocks: &Blocks) -> Usage {
        let is_held_alone = |&block: &_| blocks.is_on_device(block) && blocks.refs(block) == 1;
        let held_alone = self.loads.blocks().filter(is_held_alone);
        let num_held = held_alone.count() + self.transfers.loads().count();
        let mut usage = blocks.usage();
        usage.in_use -= num_held;
        usage.evictable += num_held;
        usage
    }
}

/// The operations on the tiers, from [`Cache::tiers`](crate::Cache::tiers).
///
/// An engine calls [`load`](Self::load) for a request whose turn it is,
/// [`take_transfers`](Self::take_transfers) for each step, and [`end`](Self::end) for each answer.
///
/// ```
/// # use kvtide_core::{AllocRequest, Cache, Layout, LoadStatus, Tier};
/// // The device has room for one block.
/// let mut cache = Cache::new(Layout::dense(2, 16)?.with_tier(Tier::Host, 4)?);
/// let (first, second) = ([[1; 32]], [[2; 32]]);
/// for chain in [&first, &second] {
///     cache.allocate("a", &AllocRequest::tokens(0, 16), chain)?;
///     cache.publish("a", 16, chain)?;
///     cache.free("a")?;
///     cache.tiers().unwrap().copy_at_once()?;
/// }
/// assert_eq!(cache.lookup(&first, 16, 16)?.num_tokens, 0);
///
/// let mut tiers = cache.tiers().unwrap();
/// assert_eq!(tiers.load("b", &first, (16, 16), None)?, LoadStatus::Loading);
/// let load = tiers.take_transfers(0.0).remove(0);
/// assert_eq!((load.tier_blocks, load.device_blocks), (vec![0], vec![1]));
/// tiers.end(load.number, true)?;
/// assert_eq!(cache.lookup(&first, 16, 16)?.num_tokens, 16);
/// # Ok::<(), kvtide_core::Error>(())
/// ```
pub struct Tiers<'a> {
    pub(crate) state: &'a mut TierState,
    pub(crate) layout: &'a Layout,
    pub(crate) pool: &'a mut Pool,
    pub(crate) step: &'a mut StepInProgress,
}

impl Tiers<'_> {
    /// Describes the engine. Until then, no blocks are kept ready for its next steps.
    ///
    /// `steps_in_flight` is 2 by default, as with async scheduling. `block_bytes` is one worker's.
    pub fn configure(
        &mut self,
        step_tokens: usize,
        steps_in_flight: Option<usize>,
        block_bytes: usize,
    ) {
        let groups = self.layout.groups.iter();
        self.state.step_blocks = groups.map(|group| group.blocks_for(step_tokens)).sum();
        self.state.steps_in_flight = steps_in_flight.unwrap_or(2);
        self.state.transfers.block_bytes = block_bytes as f64;
    }

    /// Loads what the tiers have of the first `max_tokens` tokens of a request of `length`. Ask
    /// again until it is ready, and then look the request up as usual.
    ///
    /// With `reserved`, this is a prefetch, for a request whose turn has not come. That displaces
    /// no other load, and leaves room for a step and for the blocks reserved for running prefills.
    pub fn load(
        &mut self,
        request: &str,
        chain: &(impl Chain + ?Sized),
        (max_tokens, length): (usize, usize),
        reserved: Option<usize>,
    ) -> Result<LoadStatus> {
        let headroom = reserved.map_or(0, |reserved| reserved + self.state.step_blocks);
        let room = (self.layout.peak_blocks(length), headroom);
        let loads = &mut self.state.loads;
        while !loads.is_pending(request) {
            let path = Path::find(self.layout, self.pool.tree(), chain, max_tokens, length)?;
            let hit = path.hit_length();
            let (rows, num_tokens) = (path.rows(hit), hit - path.on_device().hit_length());
            if num_tokens == 0 || self.pool.is_stalled() {
                return Ok(LoadStatus::Ready);
            }
            let Err(refusal) = loads.queue(request, (rows, num_tokens), room, self.pool) else {
                break;
            };
            if reserved.is_some() {
                return Ok(LoadStatus::NoRoom);
            } else if let Err(refusal) = loads.give_way(false, refusal, self.pool) {
                self.step.note_refusal(false, &refusal);
                return Ok(LoadStatus::NoRoom);
            }
        }
        Ok(LoadStatus::Loading)
    }

    /// Whether to [prefetch](Self::load) in this step. None is due once a waiting request has been
    /// refused, since that one needs the room first.
    pub fn take_prefetch_turn(&mut self, now: Seconds) -> bool {
        let is_due = now >= self.state.next_prefetch && !self.step.has_refused_waiter;
        if is_due {
            self.state.next_prefetch = now + SECONDS_BETWEEN_PREFETCHES;
        }
        is_due
    }

    /// The transfers that start with the step being built. Call it once for each step, after its
    /// allocations. The workers must start a load after the steps before this one, and a store
    /// after this one too.
    pub fn take_transfers(&mut self, now: Seconds) -> Vec<Transfer> {
        self.state.transfers.now = now;
        self.state.transfers.num_steps += 1;
        self.check_for_stall();
        if self.is_stalled() {
            return Vec::new();
        }
        let state = &mut *self.state;
        let mut started = (state.loads).start(self.layout, self.pool, &mut state.transfers);
        started.extend(self.start_stores());
        started
    }

    /// Records that every worker has ended a transfer. If any has failed, nothing that the transfer
    /// wrote is used, and it is not tried again. That costs only hits.
    pub fn end(&mut self, number: u64, has_succeeded: bool) -> Result<()> {
        let Some(transfer) = self.state.transfers.under_way.remove(&number) else {
            let message = format!("no transfer numbered {number} is under way");
            return Err(Error::InvalidArgument(message));
        };
        if transfer.is_load {
            (self.state.loads).end(number, &transfer.copies, has_succeeded, self.pool);
        } else {
            (transfer.copies.iter()).for_each(|&copy| self.pool.end_store(copy, has_succeeded));
        }
        if self.is_stalled() {
            self.check_for_stall();
        }
        Ok(())
    }

    /// Starts and ends a step's transfers, for a simulation in which they take no time.
    pub fn copy_at_once(&mut self) -> Result<()> {
        let transfers = self.take_transfers(self.state.transfers.now);
        (transfers.iter()).try_for_each(|transfer| self.end(transfer.number, true))
    }

    /// Whether a transfer is overdue. The cache then works as if it had no tier.
    pub fn is_stalled(&self) -> bool {
        self.pool.is_stalled()
    }

    fn check_for_stall(&mut self) {
        self.pool.copies_mut().is_stalled = self.state.transfers.is_any_overdue();
        if self.is_stalled() {
            self.state.loads.release_all(self.pool);
        }
    }

    /// The time by which all the transfers under way should have ended, if there are any.
    pub fn due_time(&self) -> Option<Seconds> {
        let transfers = self.state.transfers.under_way.values();
        transfers.map(|transfer| transfer.due_time).reduce(f64::max)
    }

    /// Whether a transfer is under way or about to start, so that even an idle engine should step.
    pub fn has_work(&self) -> bool {
        let is_busy = self.due_time().is_some() || self.state.loads.num_queued() > 0;
        !self.is_stalled() && (is_busy || self.is_store_due())
    }

    /// Keeps the cached blocks that end past the token `start` of a chain from being stored. With
    /// `drops_copies`, the tiers also lose those that they already have.
    pub fn withhold(
        &mut self,
        chain: &(impl Chain + ?Sized),
        start: usize,
        drops_copies: bool,
    ) -> Result<()> {
        let path = Path::find(self.layout, self.pool.tree(), chain, usize::MAX, 0)?;
        // The tail goes first, since a node that loses its last block can take its parents along.
        let nodes = path.nodes.into_iter().skip(1).enumerate();
        for (index, node) in nodes.skip(self.layout.depth_of(start)).rev() {
            let hash = chain.hash_at(index)?;
            for (group, _) in self.layout.cached_groups() {
                if drops_copies && self.pool.tree().is_live_with(node, &hash) {
                    self.pool.drop_from_tiers(Key { node, group });
                }
                if self.pool.tree().is_live_with(node, &hash) {
                    self.pool.withhold(Key { node, group });
                }
            }
        }
        Ok(())
    }

    /// Starts to store every evictable block, before [`reset_device`](crate::Cache::reset_device).
    /// If they do not all fit, the policy chooses.
    pub fn flush(&mut self) {
        self.state.is_flushing = true;
    }

    /// Takes every prefix from the device. The tiers keep all that they have.
    pub(crate) fn empty_device(&mut self) {
        self.state.is_flushing = false;
        self.state.loads.release_all(self.pool);
        while self.pool.blocks().usage().evictable + self.pool.blocks().num_cached_draining() > 0 {
            self.pool.evict_from_device();
        }
        // What a load in flight brings would be found after the device has lost it.
        let in_flight = self.state.transfers.loads().map(|copy| copy.source);
        let on_device = 0..self.layout.num_blocks as BlockId;
        (on_device.chain(in_flight)).for_each(|block| self.pool.unpublish(block));
    }

    /// What a tier holds, and how much has been copied so far.
    pub fn stats(&self, tier: Tier) -> TierStats {
        TierStats {
            usage: self.pool.blocks().usage_of(tier),
            num_stored: self.state.transfers.num_stored,
            num_loaded: self.state.transfers.num_loaded,
        }
    }
}
