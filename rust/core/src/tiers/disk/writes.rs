//! Writes: which blocks go to the disk, and what they are worth there.
//!
//! A request that ends *offers* the disk all its cached blocks, each with the policy's chance that
//! it will be reused. Those that the disk has get a higher value. The others are written while it
//! has room, and after that only if they are likelier to be reused than the mean of recent ones.
//!
//! All engines must be able to compare values, so a value is a time on the wall clock:
//!
//! ```text
//! value = lowest + chance * (now - lowest),    lowest = the lowest value on a full disk
//! ```
//!
//! So a block that is sure to be reused joins at the young end of an LRU list, and one with a chance
//! of a third joins a third of the way from the old end. Along a prefix the value falls, so the disk
//! evicts a tail before its head.
//!
//! A write reads a host block, whose contents are pinned meanwhile. A block that only the device has
//! is stored first.

use std::collections::{BTreeMap, VecDeque};

use hashbrown::HashSet;

use super::jobs::{DiskJob, DiskKey, DiskOperation, DiskOutcome, Purpose};
use super::state::{Disk, DiskState};
use crate::admission::Seconds;
use crate::config::{Layout, Tier};
use crate::ids::{AdapterId, BlockId, Key, NodeId, ROOT};
use crate::pool::{Pool, TierCopy};
use crate::tiers::Transfer;

/// The chance from which a full disk gets a block is the mean chance, within these bounds.
const LIKELY: (f32, f32) = (0.1, 0.5);
/// The number of tokens that the mean chance is of.
const MEAN_TOKENS: f32 = 1e6;
/// Every block is worth at least this chance, so that it can displace what is about to go anyway.
const LEAST_CHANCE: f32 = 0.02;
/// A disk that has kept a block unused for this long counts as having room. So writing everything
/// costs at most one disk of writes a day, which is what drives are rated for.
const STALE_AFTER: Seconds = 86_400.0;
/// What a block is worth less than the one before it in its offer.
const SECONDS_PER_BLOCK: Seconds = 1e-5;
/// Writes hold at most this many steps' blocks at once, and at most this part of the host.
const STEPS_OF_WRITES: usize = 8;
const HOST_DIVISOR: usize = 8;
/// The blocks in one offer of a flush. A refusal ends only its own offer.
const FLUSH_BLOCKS: usize = 4096;
/// A keep or a write is overdue after this long, and a write's time at the least bandwidth.
const GRACE: Seconds = 5.0;
const LEAST_BANDWIDTH: f64 = 100e6;

/// How full the disk is, at an engine's latest look.
#[derive(Debug, Default, Clone, Copy)]
pub struct DiskFill {
    /// The time on the clock that the disk's engines share.
    pub wall_time: Seconds,
    /// The lowest value on the disk, if it is full.
    pub lowest_value: Option<f64>,
    /// Whether the disk has lately refused writes for their rate.
    pub is_throttled: bool,
}

/// A block that was cached when it was offered. It holds nothing, so it may be gone since.
#[derive(Clone, Copy)]
pub struct Offered {
    offer: u64,
    key: DiskKey,
    node: NodeId,
    chance: f32,
    value: f64,
}

#[derive(Default)]
pub struct Writes {
    pub fill: DiskFill,
    to_keep: VecDeque<(Option<AdapterId>, Vec<Offered>)>,
    to_write: VecDeque<Offered>,
    /// The keys of `to_write`, and of the writes under way.
    queued: HashSet<DiskKey>,
    num_offers: u64,
    /// The sums for the mean chance of the tokens that the disk lacked: of chances, and of tokens.
    sums: (f32, f32),
    is_flushing: bool,
}

/// Where a write can get an offered block from, the best first. The host gets no prefix twice.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Host(BlockId),
    BeingStored,
    Device(BlockId),
    Nowhere,
}

impl DiskFill {
    fn has_room(self) -> bool {
        let is_stale = |lowest| self.wall_time - lowest > STALE_AFTER;
        !self.is_throttled && self.lowest_value.is_none_or(is_stale)
    }

    fn value(self, chance: f32) -> f64 {
        // The lowest value can lie ahead, if another engine's clock does.
        let above = |lowest: f64| {
            lowest + f64::from(chance.max(LEAST_CHANCE)) * (self.wall_time - lowest).max(1.0)
        };
        self.lowest_value.map_or(self.wall_time, above)
    }
}

impl Offered {
    fn source(&self, pool: &Pool) -> Source {
        let (node, group, tree) = (self.node, self.key.group, pool.tree());
        if !tree.is_live_with(node, &self.key.hash) {
            return Source::Nowhere;
        }
        let copies = pool.copies().expect("there is a host");
        let source = |block| match pool
            .blocks()
            .is_on_device(block)
            .then(|| copies.copy_of(block))
        {
            None => Source::Host(block),
            Some(TierCopy::Stored(copy)) => Source::Host(copy),
            Some(TierCopy::Storing(_)) => Source::BeingStored,
            Some(TierCopy::None) => Source::Device(block),
            Some(TierCopy::Withheld | TierCopy::Barred) => Source::Nowhere,
        };
        let sources = tree.blocks(Key { node, group }).map(source);
        sources.min().unwrap_or(Source::Nowhere)
    }
}

impl DiskState {
    /// Offers the cached blocks along an ended request's `path`. Each of the `chances` holds from
    /// its position on, and is `None` where the client has released the tokens.
    pub fn offer(
        &mut self,
        layout: &Layout,
        pool: &Pool,
        path: &[NodeId],
        chances: &[(usize, Option<f32>)],
    ) {
        if self.is_stalled || pool.is_stalled() {
            return;
        }
        let (mut blocks, mut chance) = (Vec::new(), 0.0_f32);
        for (index, &node) in path.iter().enumerate().rev() {
            let start = index * layout.settings.hash_block_size;
            let Some(&(_, Some(own))) = chances.iter().rfind(|(from, _)| *from <= start) else {
                continue;
            };
            // Whatever reuses a tail reuses its head.
            chance = chance.max(own);
            let keys = layout.cached_groups().map(|(group, _)| Key { node, group });
            let cached = keys.filter(|&key| pool.tree().block(key).is_some());
            blocks.extend(cached.map(|key| (key, chance)));
        }
        blocks.reverse();
        self.writes.offer(pool, &blocks);
    }
}

impl Writes {
    /// Queues the keep of some blocks of one adapter.
    fn offer(&mut self, pool: &Pool, blocks: &[(Key, f32)]) {
        let (tree, origins) = (pool.tree(), pool.tree().origins());
        self.num_offers += 1;
        let current = blocks.iter().filter(|(key, _)| !origins.is_kept(key.node));
        let offered = current.map(|&(Key { node, group }, chance)| Offered {
            offer: self.num_offers,
            key: DiskKey {
                hash: *tree.hash(node),
                group,
            },
            node,
            chance,
            value: 0.0,
        });
        let offered: Vec<_> = offered.collect();
        if let Some(first) = offered.first() {
            (self.to_keep).push_back((origins.adapter(first.node), offered));
        }
    }

    /// The least chance for which a missing block is written.
    fn least_chance(&self) -> f32 {
        match self.is_flushing || self.fill.has_room() {
            true => 0.0,
            false => (self.sums.0 / self.sums.1.max(1.0)).clamp(LIKELY.0, LIKELY.1),
        }
    }
}

impl Disk<'_> {
    /// Offers every evictable block, from the most valued, and from now on writes all that is
    /// offered. It is for an engine that is about to stop.
    pub fn flush(&mut self) {
        let (pool, writes) = (&*self.tiers.pool, &mut self.state.writes);
        writes.is_flushing = true;
        let (order, mut by_adapter) = (pool.evictor().order(), BTreeMap::<_, Vec<_>>::new());
        for (rank, &block) in order.iter().enumerate().rev() {
            let keys = pool.blocks().keys(block).expect("it is evictable");
            let chance = LIKELY.1 * (rank + 1) as f32 / order.len() as f32;
            for node in [keys.partial, keys.full]
                .into_iter()
                .filter(|&node| node != ROOT)
            {
                let blocks = by_adapter
                    .entry(pool.tree().origins().adapter(node))
                    .or_default();
                blocks.push((
                    Key {
                        node,
                        group: keys.group,
                    },
                    chance,
                ));
                if blocks.len() == FLUSH_BLOCKS {
                    writes.offer(pool, blocks);
                    blocks.clear();
                }
            }
        }
        (by_adapter.values()).for_each(|blocks| writes.offer(pool, blocks));
    }

    pub(super) fn is_write_due(&self) -> bool {
        let writes = &self.state.writes;
        !writes.to_keep.is_empty() || (!writes.to_write.is_empty() && self.num_writable() > 0)
    }

    pub(super) fn start_keeps(&mut self) -> Vec<DiskJob> {
        let DiskState { writes, jobs, .. } = &mut *self.state;
        if !writes.to_keep.is_empty() && jobs.is_any_overdue(DiskOperation::Keep) {
            writes.to_keep.clear();
        }
        let keeps = writes.to_keep.drain(..).map(|(adapter, mut blocks)| {
            for (index, block) in blocks.iter_mut().enumerate() {
                block.value = writes.fill.value(block.chance) - index as f64 * SECONDS_PER_BLOCK;
            }
            let (keys, values) = blocks.iter().map(|block| (block.key, block.value)).unzip();
            let job = jobs.start(Purpose::Keep(blocks), jobs.now + GRACE, keys);
            DiskJob {
                adapter,
                values,
                ..job
            }
        });
        keeps.collect()
    }

    pub(super) fn end_keep(&mut self, blocks: Vec<Offered>, outcomes: &[DiskOutcome]) {
        let (layout, writes) = (self.tiers.layout, &mut self.state.writes);
        let (least_chance, max_queued) = (writes.least_chance(), 2 * layout.total_blocks());
        for (block, &outcome) in blocks.into_iter().zip(outcomes) {
            if outcome != DiskOutcome::Missing {
                continue;
            }
            let tokens = layout.group(block.key.group).block_size as f32;
            let kept = MEAN_TOKENS / (MEAN_TOKENS + tokens);
            writes.sums.0 = writes.sums.0 * kept + tokens * block.chance;
            writes.sums.1 = writes.sums.1 * kept + tokens;
            let is_wanted = block.chance >= least_chance && writes.to_write.len() < max_queued;
            if is_wanted && writes.queued.insert(block.key) {
                writes.to_write.push_back(block);
            }
        }
    }

    /// The number of queued blocks that may be stored or written now.
    fn num_writable(&self) -> usize {
        let for_steps = STEPS_OF_WRITES * self.tiers.state.step_blocks;
        let most = for_steps.min(self.host_capacity() / HOST_DIVISOR).max(1);
        most.saturating_sub(self.state.jobs.num_keys(DiskOperation::Write))
    }

    /// Starts the writes of the next blocks that the host has: a job for each offer.
    pub(super) fn start_writes(&mut self) -> Vec<DiskJob> {
        if self.state.writes.to_write.is_empty() {
            return Vec::new();
        }
        let (most, writes) = (self.num_writable(), &mut self.state.writes);
        let (mut ready, mut unready) = (Vec::new(), Vec::new());
        while ready.len() + unready.len() < most
            && let Some(block) = writes.to_write.pop_front()
        {
            match block.source(self.tiers.pool) {
                Source::Host(source) => ready.push((block, source)),
                Source::Device(_) | Source::BeingStored => unready.push(block),
                Source::Nowhere => _ = writes.queued.remove(&block.key),
            }
        }
        (unready.into_iter().rev()).for_each(|block| writes.to_write.push_front(block));
        let offers = ready.chunk_by(|(one, _), (other, _)| one.offer == other.offer);
        offers.map(|blocks| self.start_write(blocks)).collect()
    }

    fn start_write(&mut self, blocks: &[(Offered, BlockId)]) -> DiskJob {
        (blocks.iter()).for_each(|&(_, source)| self.tiers.pool.pin_contents(source));
        let host_blocks = blocks
            .iter()
            .map(|&(_, source)| self.on_host(source))
            .collect();
        let (keys, values) = blocks
            .iter()
            .map(|(block, _)| (block.key, block.value))
            .unzip();
        let jobs = &mut self.state.jobs;
        let start = jobs.due_time(DiskOperation::Write).max(jobs.now + GRACE);
        let due_time = start + blocks.len() as f64 * self.state.block_bytes / LEAST_BANDWIDTH;
        DiskJob {
            adapter: self.tiers.pool.tree().origins().adapter(blocks[0].0.node),
            host_blocks,
            values,
            ..jobs.start(Purpose::Write(blocks.to_vec()), due_time, keys)
        }
    }

    /// Starts the store of the next blocks that only the device has.
    pub(super) fn store_for_writes(&mut self) -> Option<Transfer> {
        if self.state.writes.to_write.is_empty() {
            return None;
        }
        let next = self.state.writes.to_write.iter().take(self.num_writable());
        let is_unstored =
            |block: &&Offered| matches!(block.source(self.tiers.pool), Source::Device(_));
        let unstored: Vec<_> = next.filter(is_unstored).copied().collect();
        let num_wanted = unstored.len().min(self.room_on_host());
        let num_empty = self.tiers.empty_on_host(num_wanted);
        let mut copies = Vec::new();
        for block in unstored.iter().take(num_empty) {
            // The room may have come from this very block.
            if let Source::Device(source) = block.source(self.tiers.pool) {
                copies.push(self.tiers.pool.start_store(source, Tier::Host));
            }
        }
        let transfers = &mut self.tiers.state.transfers;
        (!copies.is_empty()).then(|| transfers.start(self.tiers.layout, None, copies))
    }

    pub(super) fn end_write(&mut self, blocks: Vec<(Offered, BlockId)>, outcomes: &[DiskOutcome]) {
        let Writes {
            to_write, queued, ..
        } = &mut self.state.writes;
        for (block, source) in &blocks {
            self.tiers.pool.unpin_contents(*source);
            queued.remove(&block.key);
        }
        if outcomes
            .iter()
            .any(|&outcome| outcome != DiskOutcome::Present)
        {
            // The rest of the prefix would be of no use.
            to_write.retain(|block| block.offer != blocks[0].0.offer || !queued.remove(&block.key));
        }
    }
}
