//! Reads, which copy what a [find](super::finds) has found to the host.
//!
//! A read is made only if it is quicker than the prefill that it saves. Requests whose turn has come
//! go first, and then the others from the oldest, while what has been fetched for those that wait
//! is under half of the host. What is read joins the cache, whether or not its request still waits.

use std::mem;
use std::sync::Arc;

use super::fetches::{DiskHit, Fetch, MAX_FINDS, Place, Stage, key_at};
use super::jobs::{DiskJob, DiskOperation, DiskOutcome, Purpose};
use super::state::{Disk, DiskState};
use crate::admission::Seconds;
use crate::chain::BlockHash;
use crate::config::Tier;
use crate::ids::{AdapterId, BlockId, Key, Keys, ROOT};
use crate::index::OnDisk;

/// A read is overdue once it has taken this much longer than the prefill that it saves.
const READ_GRACE: Seconds = 2.0;
/// A fetch takes a request this many more steps. They count for no more than this time, since long
/// steps mean that prefills are queueing.
const FURTHER_STEPS: f64 = 3.0;
const MAX_STEPS_DELAY: Seconds = 0.05;
/// The most requests that are considered for a read before their turn, in one step.
const MAX_PREFETCHES: usize = 8;

/// A read that is under way. It can outlive its request.
pub struct Reading {
    fetch: u64,
    hashes: Arc<[BlockHash]>,
    adapter: Option<AdapterId>,
    /// The number of changes of weights before it started.
    epoch: u64,
    /// Its blocks by position, each with the host block that it holds a reference to.
    pub blocks: Vec<(Place, BlockId)>,
}

/// The longest hit that the disk and the host's room allow.
pub struct Plan {
    in_memory: usize,
    hit: usize,
    to_read: Vec<Place>,
    /// The hit's blocks that only the host has.
    on_host: Vec<BlockId>,
}

impl Disk<'_> {
    /// Decides afresh whether a request is to have a read, and returns its plan if so.
    pub(super) fn review(&mut self, number: u64) -> Option<Plan> {
        let plan = self.plan(&self.state.fetches.all[&number]);
        let num_blocks = plan.to_read.len();
        let load_time = num_blocks as f64 * self.tiers.state.time_to_load(Tier::Host);
        let gain = self.cost.of(plan.in_memory, plan.hit)
            - self.state.time_to_read(num_blocks)
            - load_time;
        let is_worthwhile = num_blocks > 0 && gain > self.least_gain();
        let stage = if is_worthwhile {
            Stage::Found
        } else {
            Stage::Idle
        };
        let fetch = self.state.fetches.set_stage(number, stage);
        fetch.longest = fetch.longest.max(plan.hit * usize::from(num_blocks > 0));
        is_worthwhile.then(|| {
            let num_tokens = plan.hit;
            fetch.expected = DiskHit {
                num_tokens,
                num_blocks,
            };
            plan
        })
    }

    /// The time that a fetch must save to be worth its further steps.
    pub(super) fn least_gain(&self) -> Seconds {
        if self.is_engine_busy {
            (FURTHER_STEPS * self.state.jobs.step_time).min(MAX_STEPS_DELAY)
        } else {
            0.0
        }
    }

    /// The most host blocks that reads may have, and that one request's hit may. The device's
    /// stores need the rest.
    pub(super) fn max_blocks(&self) -> usize {
        self.host_capacity() - self.host_capacity().div_ceil(4)
    }

    fn plan(&self, fetch: &Fetch) -> Plan {
        let (layout, pool) = (self.tiers.layout, &*self.tiers.pool);
        let mut max_tokens = fetch.wanted.max_tokens;
        loop {
            let path = fetch.path(layout, pool, max_tokens);
            let in_memory = path.hit_length();
            // What the disk has is of the current weights, and cannot continue a kept prefix.
            let is_kept = (path.nodes.iter()).any(|&node| pool.tree().origins().is_kept(node));
            let path = path.with_disk(OnDisk {
                places: &fetch.found,
                max_tokens,
            });
            let hit = if is_kept {
                in_memory
            } else {
                path.hit_length()
            };
            let (mut on_host, mut to_read) = path.sources(hit);
            on_host.retain(|&block| !pool.blocks().is_on_device(block));
            to_read.retain(|_| hit > in_memory);
            let num_blocks = to_read.len() + on_host.len();
            if to_read.is_empty() || num_blocks <= self.max_blocks() {
                return Plan {
                    in_memory,
                    hit,
                    to_read,
                    on_host,
                };
            }
            let shorter = in_memory + (hit - in_memory) * self.max_blocks() / num_blocks;
            max_tokens = layout.align_down(shorter);
        }
    }

    pub(super) fn start_reads(&mut self) -> Vec<DiskJob> {
        let in_turn = mem::take(&mut self.state.fetches.in_turn);
        let early = self.state.fetches.found.iter().take(MAX_PREFETCHES);
        let candidates: Vec<_> = (in_turn.iter().map(|&number| (number, true)))
            .chain(early.map(|&number| (number, false)))
            .collect();
        let mut jobs = Vec::new();
        for (number, is_in_turn) in candidates {
            let fetches = &self.state.fetches;
            if !fetches.found.contains(&number) {
                continue;
            }
            let (num_taken, most) = match is_in_turn {
                true => (
                    self.state.jobs.num_keys(DiskOperation::Read),
                    self.max_blocks(),
                ),
                false => (fetches.num_blocks_read, self.host_capacity() / 2),
            };
            if num_taken + fetches.all[&number].expected.num_blocks > most {
                break;
            }
            jobs.extend(
                self.review(number)
                    .and_then(|plan| self.start_read(number, plan)),
            );
        }
        jobs
    }

    /// Starts a read, unless it must wait for room or for another request's read of its blocks.
    fn start_read(&mut self, number: u64, plan: Plan) -> Option<DiskJob> {
        let (layout, fetches) = (self.tiers.layout, &self.state.fetches);
        let hashes = Arc::clone(&fetches.all[&number].hashes);
        let keys = plan
            .to_read
            .iter()
            .map(|&place| key_at(layout, &hashes, place));
        let keys: Vec<_> = keys.collect();
        if keys.iter().any(|key| fetches.being_read.contains(key))
            || self.room_on_host() < keys.len() + plan.on_host.len()
        {
            return None;
        }
        // The room is not to come from the request's own hit.
        plan.on_host
            .iter()
            .for_each(|&block| self.tiers.pool.incref(block));
        let has_room = self.tiers.empty_on_host(keys.len()) >= keys.len();
        self.tiers.pool.decref_from_tail(plan.on_host.into_iter());
        if !has_room {
            self.state.fetches.set_stage(number, Stage::Idle);
            return None;
        }
        let places = plan.to_read.into_iter();
        let blocks: Vec<_> = places
            .map(|place| (place, self.tiers.pool.alloc_in(Tier::Host)))
            .collect();
        let host_blocks = blocks
            .iter()
            .map(|&(_, block)| self.on_host(block))
            .collect();

        let DiskState { fetches, jobs, .. } = &mut *self.state;
        let adapter = fetches.all[&number].wanted.adapter;
        let reading = Reading {
            fetch: number,
            hashes,
            adapter,
            epoch: fetches.epoch,
            blocks,
        };
        let start = jobs
            .due_time(DiskOperation::Read)
            .max(jobs.now + READ_GRACE);
        let due_time = start + self.cost.of(plan.in_memory, plan.hit);
        let job = jobs.start(Purpose::Read(reading), due_time, keys);
        fetches.being_read.extend(&job.keys);
        fetches.num_blocks_read += job.keys.len();
        let fetch = fetches.set_stage(number, Stage::Reading);
        fetch.num_blocks_read += job.keys.len();
        fetch.read_from.get_or_insert(plan.in_memory);
        fetch.builds_on = plan.hit;
        Some(DiskJob {
            request: Some(fetch.request.clone()),
            adapter,
            host_blocks,
            ..job
        })
    }

    pub(super) fn end_read(
        &mut self,
        reading: Reading,
        outcomes: &[DiskOutcome],
        seconds: Seconds,
    ) {
        let is_read = |outcome: &&DiskOutcome| **outcome == DiskOutcome::Present;
        let (state, num_read) = (&mut *self.state, outcomes.iter().filter(is_read).count());
        (state.speed).observe(num_read as f64 * state.block_bytes, seconds, state.jobs.now);
        if reading.epoch == state.fetches.epoch {
            for &(place, _) in &reading.blocks {
                let key = key_at(self.tiers.layout, &reading.hashes, place);
                state.fetches.being_read.remove(&key);
            }
            self.publish(&reading, outcomes);
        }
        let blocks = reading.blocks.iter().map(|&(_, block)| block);
        self.tiers.pool.decref_from_tail(blocks);

        let fetches = &mut self.state.fetches;
        if reading.epoch == fetches.epoch && fetches.stage(reading.fetch).is_some() {
            let fetch = fetches.set_stage(reading.fetch, Stage::Idle);
            (reading.blocks.iter()).for_each(|(place, _)| _ = fetch.found.remove(place));
            if num_read < outcomes.len() {
                // A shorter hit may need an earlier state or window. To ask again would not help.
                fetch.num_finds = MAX_FINDS;
                self.review(reading.fetch);
            }
        }
    }

    /// Lets lookups find the blocks that were read, unless the cache has got them meanwhile.
    fn publish(&mut self, reading: &Reading, outcomes: &[DiskOutcome]) {
        let (layout, pool) = (self.tiers.layout, &mut *self.tiers.pool);
        let mut path = Vec::new();
        for (&((group, position), block), &outcome) in reading.blocks.iter().zip(outcomes) {
            let rule = layout.group(group);
            match outcome {
                DiskOutcome::Present => {}
                // No hit can reach what follows a gap in full attention.
                _ if rule.is_dense() => break,
                _ => continue,
            }
            for hash in &reading.hashes[path.len()..layout.depth_of(position)] {
                let parent = path.last().copied().unwrap_or(ROOT);
                if pool.tree().origins().is_kept(parent) {
                    return;
                }
                path.push(pool.descend(parent, hash));
                if let Some(adapter) = reading.adapter.filter(|_| parent == ROOT) {
                    pool.set_adapter(path[0], adapter);
                }
            }
            let node = *path.last().expect("a prefix has a hash");
            let key = Key { node, group };
            if pool.tree().block(key).is_none() && !pool.tree().origins().is_kept(node) {
                pool.publish_in_tier(block, Keys::one(key, !rule.is_boundary(position)));
            }
        }
        let (evictor, mut context) = pool.evictor_mut();
        evictor.on_longer_prefix(&path, &mut context);
    }
}
