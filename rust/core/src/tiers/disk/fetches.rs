//! Fetches, which bring a waiting request's prefix from the disk to the host.
//!
//! ```text
//!        it arrives           the disk answers         the host has room           the workers answer
//! ToFind ─────────▶ Finding ──────────────────▶ Found ──────────────────▶ Reading ──────────────────▶ Idle
//!                                                 ▲          a block could not be read       │
//!                                                 └──────────────────────────────────────────┘
//! ```
//!
//! A read is made only if it is quicker than the prefill that it saves. Requests whose turn has come
//! go first, and then the others from the oldest, while what has been fetched for those that wait
//! is under half of the host. What is read joins the cache, whether or not its request still waits.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use super::jobs::{DiskJob, DiskKey, DiskOperation, DiskOutcome, Purpose};
use super::state::{Disk, DiskState};
use crate::admission::Seconds;
use crate::chain::{BlockHash, Chain};
use crate::config::{Layout, Tier};
use crate::error::Result;
use crate::ids::{AdapterId, BlockId, GroupId, Key, Keys, ROOT};
use crate::index::{OnDisk, Path};
use crate::pool::Pool;

/// A request waits for a find for the time of the prefill at stake, but within these bounds.
const FIND_SECONDS: (Seconds, Seconds) = (0.25, 2.0);
/// A read is overdue once it has taken this much longer than the prefill that it saves.
const READ_GRACE: Seconds = 2.0;
/// A fetch takes a request this many more steps. They count for no more than this time, since long
/// steps mean that prefills are queueing.
const FURTHER_STEPS: f64 = 3.0;
const MAX_STEPS_DELAY: Seconds = 0.05;
/// How often a request asks, if what it had in memory keeps being evicted.
const MAX_FINDS: u8 = 3;
/// The most requests that are considered for a read before their turn, in one step.
const MAX_PREFETCHES: usize = 8;

/// A request's block: its group, and the position at which its prefix ends.
pub type Place = (GroupId, usize);

/// What a waiting request may take from the disk.
#[derive(Debug, Clone, Copy)]
pub struct Wanted {
    /// The longest hit that it may have.
    pub max_tokens: usize,
    /// Its length.
    pub length: usize,
    /// Its adapter, if it has one.
    pub adapter: Option<AdapterId>,
}

/// The hit that a request will have once its fetch has ended.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct DiskHit {
    pub num_tokens: usize,
    /// The blocks that are to be read for it.
    pub num_blocks: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    ToFind,
    Finding { job: u64, waits_until: Seconds },
    Found,
    Reading,
    Idle,
}

struct Fetch {
    request: String,
    hashes: Arc<[BlockHash]>,
    wanted: Wanted,
    stage: Stage,
    /// What the disk has said that it has, less what has been read.
    found: HashSet<Place>,
    expected: DiskHit,
    /// The hit in memory that the disk's answer builds on.
    builds_on: usize,
    /// The hit that the disk's answer allowed, whether or not it was worth reading.
    longest: usize,
    /// The hit in memory before the first read, if there has been one.
    read_from: Option<usize>,
    num_blocks_read: usize,
    num_finds: u8,
}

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
struct Plan {
    in_memory: usize,
    hit: usize,
    to_read: Vec<Place>,
    /// The hit's blocks that only the host has.
    on_host: Vec<BlockId>,
}

/// The waiting requests' fetches, which are numbered in order of arrival.
#[derive(Default)]
pub struct Fetches {
    all: BTreeMap<u64, Fetch>,
    numbers: HashMap<String, u64>,
    num_arrivals: u64,
    to_find: Vec<u64>,
    found: BTreeSet<u64>,
    /// Those of `found` whose turn has come in this step.
    in_turn: Vec<u64>,
    being_read: HashSet<DiskKey>,
    /// The blocks that have been or are being read for requests that still wait.
    num_blocks_read: usize,
    epoch: u64,
}

impl DiskState {
    /// The hit that a waiting request can count on, if that needs the disk.
    pub fn expected_hit(&self, request: &str) -> DiskHit {
        let number = self
            .fetches
            .numbers
            .get(request)
            .filter(|_| !self.is_stalled);
        number.map_or_else(DiskHit::default, |number| self.fetches.all[number].expected)
    }

    /// Counts what a request that starts on a hit of this length has had from the disk.
    pub fn on_start(&mut self, request: &str, hit: usize) {
        if let Some(fetch) = self.fetches.remove(request) {
            let read_from = fetch.read_from.unwrap_or(hit);
            self.stats.num_hit_tokens += hit.min(fetch.longest).saturating_sub(read_from) as u64;
            self.stats.num_unread_tokens += fetch.longest.saturating_sub(hit) as u64;
        }
    }

    pub fn on_dequeue(&mut self, request: &str) {
        self.fetches.remove(request);
    }

    /// Voids what the disk has said and what is being read, since that is of other weights.
    pub fn on_new_weights(&mut self) {
        let fetches = &mut self.fetches;
        fetches.epoch += 1;
        fetches.found.clear();
        fetches.being_read.clear();
        fetches.to_find = fetches.all.keys().copied().collect();
        for fetch in fetches.all.values_mut() {
            (fetch.stage, fetch.expected, fetch.longest) = (Stage::ToFind, DiskHit::default(), 0);
        }
    }
}

impl Fetches {
    fn remove(&mut self, request: &str) -> Option<Fetch> {
        let number = self.numbers.remove(request)?;
        let fetch = self.all.remove(&number)?;
        self.found.remove(&number);
        self.num_blocks_read -= fetch.num_blocks_read;
        Some(fetch)
    }

    fn set_stage(&mut self, number: u64, stage: Stage) -> &mut Fetch {
        match stage {
            Stage::Found => self.found.insert(number),
            _ => self.found.remove(&number),
        };
        let fetch = self.all.get_mut(&number).expect("its request waits");
        fetch.stage = stage;
        match stage {
            Stage::ToFind => self.to_find.push(number),
            Stage::Idle => fetch.expected = DiskHit::default(),
            _ => {}
        }
        fetch
    }

    fn stage(&self, number: u64) -> Option<Stage> {
        self.all.get(&number).map(|fetch| fetch.stage)
    }
}

impl Fetch {
    fn path<'a>(&self, layout: &'a Layout, pool: &'a Pool, max_tokens: usize) -> Path<'a> {
        let path = Path::find(
            layout,
            pool.tree(),
            &self.hashes,
            max_tokens,
            self.wanted.length,
        );
        path.expect("a slice has its hashes")
    }
}

fn key_at(layout: &Layout, hashes: &[BlockHash], (group, position): Place) -> DiskKey {
    let hash = hashes[layout.depth_of(position) - 1];
    DiskKey { hash, group }
}

impl Disk<'_> {
    /// Starts the fetch of a request that has arrived. It ends when the request is allocated or
    /// [dequeued](crate::Cache::dequeue).
    pub fn want(
        &mut self,
        request: &str,
        chain: &(impl Chain + ?Sized),
        wanted: Wanted,
    ) -> Result<()> {
        let layout = self.tiers.layout;
        let depth = chain.num_hashes().min(layout.depth_of(wanted.max_tokens));
        let max_tokens = depth * layout.settings.hash_block_size;
        let fetch = Fetch {
            request: request.to_owned(),
            hashes: chain.read(0..depth)?.into(),
            wanted: Wanted {
                max_tokens,
                ..wanted
            },
            stage: Stage::ToFind,
            found: HashSet::new(),
            expected: DiskHit::default(),
            builds_on: 0,
            longest: 0,
            read_from: None,
            num_blocks_read: 0,
            num_finds: 0,
        };
        let fetches = &mut self.state.fetches;
        fetches.remove(request);
        fetches.num_arrivals += 1;
        fetches
            .numbers
            .insert(request.to_owned(), fetches.num_arrivals);
        fetches.all.insert(fetches.num_arrivals, fetch);
        fetches.to_find.push(fetches.num_arrivals);
        Ok(())
    }

    /// The finds that are due. They need no worker and no step, and requests wait for them.
    pub fn take_finds(&mut self, now: Seconds) -> Vec<DiskJob> {
        self.state.jobs.now = now;
        let numbers = mem::take(&mut self.state.fetches.to_find).into_iter();
        numbers
            .filter_map(|number| self.start_find(number))
            .collect()
    }

    /// Whether a request whose turn it is should wait for the disk. Others may pass it.
    pub fn must_wait(&mut self, request: &str) -> bool {
        let is_stalled = self.is_stalled();
        let fetches = &mut self.state.fetches;
        let Some(&number) = fetches.numbers.get(request).filter(|_| !is_stalled) else {
            return false;
        };
        let fetch = &fetches.all[&number];
        match fetch.stage {
            Stage::Finding { waits_until, .. } => return self.state.jobs.now < waits_until,
            Stage::ToFind | Stage::Reading => {}
            Stage::Found => fetches.in_turn.push(number),
            Stage::Idle => {
                let path =
                    || fetch.path(self.tiers.layout, self.tiers.pool, fetch.wanted.max_tokens);
                if fetch.num_finds >= MAX_FINDS || path().hit_length() >= fetch.builds_on {
                    return false;
                }
                fetches.set_stage(number, Stage::ToFind);
            }
        }
        true
    }

    fn start_find(&mut self, number: u64) -> Option<DiskJob> {
        let (layout, pool, now) = (self.tiers.layout, &*self.tiers.pool, self.state.jobs.now);
        let (is_stalled, least_gain) = (self.is_stalled(), self.least_gain());
        (self.state.fetches.stage(number)).filter(|&stage| stage == Stage::ToFind)?;
        let fetch = self.state.fetches.set_stage(number, Stage::Idle);
        let (path, end) = {
            let max_tokens = fetch.wanted.max_tokens;
            (fetch.path(layout, pool, max_tokens), max_tokens)
        };
        (fetch.builds_on, fetch.num_finds) = (path.hit_length(), fetch.num_finds.saturating_add(1));
        let at_stake = self.cost.of(fetch.builds_on, layout.align_down(end));
        if is_stalled || at_stake <= least_gain {
            return None;
        }
        let places = path.lacked(fetch.builds_on, end);
        let keys = places
            .iter()
            .map(|&place| key_at(layout, &fetch.hashes, place));
        let (keys, request, adapter) =
            (keys.collect(), fetch.request.clone(), fetch.wanted.adapter);
        let purpose = Purpose::Find(number, places);
        let job = self.state.jobs.start(purpose, now + FIND_SECONDS.1, keys);
        let stage = Stage::Finding {
            job: job.number,
            waits_until: now + at_stake.clamp(FIND_SECONDS.0, FIND_SECONDS.1),
        };
        self.state.fetches.set_stage(number, stage);
        Some(DiskJob {
            request: Some(request),
            adapter,
            ..job
        })
    }

    pub(super) fn end_find(
        &mut self,
        job: u64,
        number: u64,
        places: Vec<Place>,
        outcomes: &[DiskOutcome],
    ) {
        let stage = self.state.fetches.stage(number);
        if !matches!(stage, Some(Stage::Finding { job: awaited, .. }) if awaited == job) {
            return;
        }
        let answers = places.into_iter().zip(outcomes);
        let present = answers.filter(|(_, outcome)| **outcome == DiskOutcome::Present);
        let fetch = self.state.fetches.set_stage(number, Stage::Idle);
        fetch.found = present.map(|(place, _)| place).collect();
        if !fetch.found.is_empty() {
            self.review(number);
        }
    }

    /// Decides afresh whether a request is to have a read, and returns its plan if so.
    fn review(&mut self, number: u64) -> Option<Plan> {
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

    fn least_gain(&self) -> Seconds {
        if self.is_engine_busy {
            (FURTHER_STEPS * self.state.jobs.step_time).min(MAX_STEPS_DELAY)
        } else {
            0.0
        }
    }

    /// The most host blocks that reads may have, and that one request's hit may. The device's
    /// stores need the rest.
    fn max_blocks(&self) -> usize {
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
