//! Writes: which blocks go to the disk, and what they are worth there.
//!
//! A request that ends *offers* the disk all its cached blocks, each with the policy's chance that
//! it will be reused. Those that the disk has get a higher value. The others are written while it
//! has room, and after that only those that the [`Selection`] takes. A prompt that is sure to be
//! taken is also offered during its answer, which can last minutes.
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

use super::backing::Turnover;
use super::jobs::{DiskJob, DiskKey, DiskOperation, DiskOutcome, Purpose};
use super::selection::{LIKELY, Selection};
use super::state::{Disk, DiskState};
use crate::admission::Seconds;
use crate::config::{Layout, Tier};
use crate::ids::{AdapterId, BlockId, Key, NodeId, ROOT};
use crate::pool::{Pool, TierCopy};
use crate::tiers::Transfer;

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
    /// The number of blocks before it in its offer.
    pub index: usize,
    pub key: DiskKey,
    pub node: NodeId,
    prospect: Prospect,
    pub value: f64,
}

/// What the choice to write a block goes by.
#[derive(Clone, Copy)]
struct Prospect {
    /// The chance that it will be reused.
    chance: f32,
    /// Whether its request has computed it, and not hit it.
    is_new: bool,
}

#[derive(Default)]
pub struct Writes {
    pub fill: DiskFill,
    to_keep: VecDeque<(Option<AdapterId>, Vec<Offered>)>,
    to_write: VecDeque<Offered>,
    /// The keys of `to_write`, and of the writes under way.
    queued: HashSet<DiskKey>,
    num_offers: u64,
    selection: Selection,
    pub turnover: Turnover,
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
    /// Whether the disk takes every block that has this chance of reuse.
    pub fn takes_all_with(&self, chance: f32) -> bool {
        chance >= LIKELY || !self.writes.is_selective()
    }

    /// Offers the cached blocks along the `path` of a request that started on a hit of `num_reused`
    /// tokens. Each of the `chances` holds from its position on, and is `None` where the client has
    /// released the tokens.
    pub fn offer(
        &mut self,
        layout: &Layout,
        pool: &Pool,
        (path, num_reused): (&[NodeId], usize),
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
            let is_new = start >= num_reused;
            blocks.extend(cached.map(|key| (key, Prospect { chance, is_new })));
        }
        blocks.reverse();
        self.writes.offer(pool, &blocks);
    }
}

impl Writes {
    /// Queues the keep of some blocks of one adapter.
    fn offer(&mut self, pool: &Pool, blocks: &[(Key, Prospect)]) {
        let (tree, origins) = (pool.tree(), pool.tree().origins());
        self.num_offers += 1;
        let current = blocks.iter().filter(|(key, _)| !origins.is_kept(key.node));
        let offered = current
            .zip(0..)
            .map(|(&(Key { node, group }, prospect), index)| Offered {
                offer: self.num_offers,
                index,
                key: DiskKey {
                    hash: *tree.hash(node),
                    group,
                },
                node,
                prospect,
                value: 0.0,
            });
        let offered: Vec<_> = offered.collect();
        if let Some(first) = offered.first() {
            (self.to_keep).push_back((origins.adapter(first.node), offered));
        }
    }

    /// Whether the disk gets only some of the blocks that it lacks.
    pub fn is_selective(&self) -> bool {
        !self.is_flushing && !self.fill.has_room()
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
            let chance = LIKELY * (rank + 1) as f32 / order.len() as f32;
            for node in [keys.partial, keys.full]
                .into_iter()
                .filter(|&node| node != ROOT)
            {
                let blocks = by_adapter
                    .entry(pool.tree().origins().adapter(node))
                    .or_default();
                let (group, is_new) = (keys.group, false);
                blocks.push((Key { node, group }, Prospect { chance, is_new }));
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
            for block in &mut blocks {
                let lag = block.index as f64 * SECONDS_PER_BLOCK;
                block.value = writes.fill.value(block.prospect.chance) - lag;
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
        self.tell_policy(blocks.iter().zip(outcomes));
        let (num_in_memory, writes) = (self.tiers.layout.total_blocks(), &mut self.state.writes);
        let is_selective = writes.is_selective();
        let least_chance = if is_selective {
            writes.selection.least_chance()
        } else {
            0.0
        };
        let (mut num_new, num_queued) = (0, writes.to_write.len());
        for (block, &outcome) in blocks.into_iter().zip(outcomes) {
            if outcome != DiskOutcome::Missing {
                continue;
            }
            let Prospect { chance, is_new } = block.prospect;
            num_new += usize::from(is_new);
            let is_wanted = chance >= least_chance && writes.to_write.len() < 2 * num_in_memory;
            if is_wanted && writes.queued.insert(block.key) {
                writes.to_write.push_back(block);
            }
        }
        if is_selective {
            let num_taken = writes.to_write.len() - num_queued;
            writes.selection.count(num_new, num_taken, num_in_memory);
            writes
                .turnover
                .count(num_new, num_in_memory, writes.fill.wall_time);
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
        self.tell_policy(blocks.iter().map(|(block, _)| block).zip(outcomes));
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
