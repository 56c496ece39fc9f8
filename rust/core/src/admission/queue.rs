//! The waiting requests, in the order in which vLLM would try them, and what each has cached.

use std::collections::BTreeMap;

use hashbrown::HashMap;

use super::Seconds;
use super::retries::PromptKey;
use crate::chain::BlockHash;
use crate::config::{Layout, Tier};
use crate::ids::Key;
use crate::index::{LookupCursor, Path};
use crate::pool::Pool;
use crate::tiers::{DiskHit, DiskState, TierState};

/// The time after which a request's hit is looked up again, even if its end seems not to have
/// moved.
const REFRESH_AFTER: Seconds = 1.0;

/// What the engine says of a request that joins its queue.
#[derive(Debug, Default, Clone, Copy)]
pub struct Arrival {
    /// Its prompt and its output so far, in tokens.
    pub length: usize,
    /// As in vLLM, a lower number is more urgent. It is 0 unless the engine schedules by priority.
    pub priority: i64,
    /// Its place among equally urgent requests, if the engine does not queue them as they join.
    pub order: Option<i64>,
    /// Whether it has run before, as a preempted request or a streamed session has.
    pub has_run: bool,
    /// Whether another engine has computed its prompt, which a connector will load.
    pub is_prefilled: bool,
    /// The time at which it joins.
    pub time: Seconds,
}

/// A place in the queue: a priority, an order and a number of arrivals.
pub type Place = (i64, i64, i64);

pub struct Waiter {
    pub name: String,
    pub arrival: Arrival,
    /// Its hashes. There are none if it may not read the cache.
    pub hashes: Vec<BlockHash>,
    /// The tokens that it would hit.
    pub hit: usize,
    /// The time to load the part of its hit that is in the tiers.
    pub load_time: Seconds,
    /// The tokens that full attention has in memory, which is at least its hit there.
    pub cached: usize,
    /// The leading tokens whose blocks running requests use, so that they would take no more room.
    pub shared: usize,
    /// Whether it was held when it was last considered.
    pub is_held: bool,
    /// The tokens that it had cached when it began to wait for a running prefill, if it has.
    pub followed_from: Option<usize>,
    /// The length in hashes of the context that it continues, if it has come back in time.
    pub continues: Option<usize>,
    /// Whether its earlier attempt timed out.
    pub is_retry: bool,
    /// The tokens to compute of the later requests that have started before it.
    pub passed_by: usize,
    /// The time at which it would have been the oldest in vLLM's order, once that has come.
    pub turn: Option<Seconds>,
    on_disk: DiskHit,
    cursor: LookupCursor,
    looked_up_at: Option<Seconds>,
}

impl Waiter {
    pub fn new(name: &str, arrival: Arrival, hashes: Vec<BlockHash>) -> Self {
        Self {
            name: name.to_owned(),
            arrival,
            hashes,
            hit: 0,
            load_time: 0.0,
            cached: 0,
            shared: 0,
            is_held: false,
            followed_from: None,
            continues: None,
            is_retry: false,
            passed_by: 0,
            turn: None,
            on_disk: DiskHit::default(),
            cursor: LookupCursor::default(),
            looked_up_at: None,
        }
    }

    /// Brings what it has cached up to date. Mostly that takes constant time.
    pub fn refresh(
        &mut self,
        layout: &Layout,
        pool: &Pool,
        (tiers, disk): (&TierState, Option<&DiskState>),
        now: Seconds,
    ) {
        if self.hashes.is_empty() {
            return;
        }
        let (length, tree, infallible) =
            (self.arrival.length, pool.tree(), "a slice has its hashes");
        let limit = length.saturating_sub(1);
        let cached = (self.cursor.advance(layout, tree, &self.hashes, limit)).expect(infallible);
        let on_disk = disk.map_or_else(DiskHit::default, |disk| disk.expected_hit(&self.name));
        let is_recent = self
            .looked_up_at
            .is_some_and(|time| now < time + REFRESH_AFTER);
        if (cached, on_disk) == (self.cached, self.on_disk) && is_recent {
            return;
        }
        let path = Path::find(layout, tree, &self.hashes, limit, length).expect(infallible);
        (self.hit, self.cached, self.looked_up_at) = (path.hit_length(), cached, Some(now));
        if layout.has_tiers() {
            let blocks = path.rows(self.hit).into_iter().flatten();
            let sources = blocks.filter_map(|block| layout.tiers.tier_of(block));
            self.load_time = sources.map(|tier| tiers.time_to_load(tier)).sum();
        }
        let dense = layout.cached_groups().find(|(_, group)| group.is_dense());
        self.shared = dense.map_or(0, |(group, rule)| {
            let is_in_use = |end: &usize| {
                let node = path.node_at(*end);
                let block = tree.block(Key { node, group });
                block.is_some_and(|block| !pool.blocks().is_evictable(block))
            };
            let ends = (rule.block_size..=self.hit).step_by(rule.block_size);
            ends.take_while(is_in_use).last().unwrap_or(0)
        });
        self.on_disk = on_disk;
        if let Some(disk) = disk.filter(|_| on_disk.num_tokens > self.hit) {
            self.hit = on_disk.num_tokens;
            self.load_time += disk.time_to_read(on_disk.num_blocks)
                + on_disk.num_blocks as f64 * tiers.time_to_load(Tier::Host);
        }
    }

    /// The number of free blocks that it takes, on its way to the end of its prefill.
    pub fn num_blocks(&self, layout: &Layout) -> usize {
        (layout.peak_blocks(self.arrival.length)).saturating_sub(layout.blocks_for(self.shared))
    }

    /// The tokens that its hit or its load leaves.
    pub fn num_to_compute(&self) -> usize {
        match self.arrival.is_prefilled {
            true => 1,
            false => self.arrival.length - self.hit,
        }
    }

    pub fn prompt_key(&self) -> PromptKey {
        PromptKey(self.arrival.length, self.hashes.last().copied())
    }

    /// Whether most of it is yet to be computed.
    pub fn is_cold(&self) -> bool {
        !self.arrival.is_prefilled && self.hit < self.arrival.length / 2
    }
}

#[derive(Default)]
pub struct Queue {
    pub waiters: BTreeMap<Place, Waiter>,
    /// The requests that the scheduler has taken out of its queue in this step.
    taken: Vec<(Place, Waiter)>,
    places: HashMap<String, Place>,
    num_arrivals: i64,
}

impl Queue {
    pub fn add(&mut self, waiter: Waiter) {
        let arrival = waiter.arrival;
        self.num_arrivals += 1;
        // vLLM resumes preempted requests first, and the latest of them first.
        let sign = if arrival.has_run { -1 } else { 1 };
        let place = (
            arrival.priority,
            arrival.order.unwrap_or(0),
            sign * self.num_arrivals,
        );
        self.places.insert(waiter.name.clone(), place);
        self.waiters.insert(place, waiter);
    }

    pub fn get(&self, name: &str) -> Option<&Waiter> {
        self.waiters.get(self.places.get(name)?)
    }

    /// Removes a request that starts on a hit of this length, and records whom it has passed.
    pub fn start(&mut self, name: &str, hit: usize) -> Option<Waiter> {
        let (place, mut waiter) = self.remove_entry(name)?;
        waiter.hit = hit.min(waiter.arrival.length);
        let num_tokens = waiter.num_to_compute();
        for (_, ahead) in self.waiters.range_mut(..place) {
            ahead.passed_by += num_tokens;
        }
        Some(waiter)
    }

    pub fn remove(&mut self, name: &str) -> Option<Waiter> {
        self.remove_entry(name).map(|(_, waiter)| waiter)
    }

    fn remove_entry(&mut self, name: &str) -> Option<(Place, Waiter)> {
        let place = self.places.remove(name)?;
        self.waiters.remove_entry(&place).or_else(|| {
            let index = self.taken.iter().position(|(taken, _)| *taken == place)?;
            Some(self.taken.swap_remove(index))
        })
    }

    /// Sets a request aside until the next step, unless it has started. That ends its hold,
    /// and this returns whether it had one.
    pub fn take(&mut self, name: &str) -> bool {
        let place = self.places.get(name);
        let Some((place, mut waiter)) = place.and_then(|it| self.waiters.remove_entry(it)) else {
            return false;
        };
        let was_held = std::mem::take(&mut waiter.is_held);
        self.taken.push((place, waiter));
        was_held
    }

    pub fn put_back(&mut self) {
        self.waiters.extend(self.taken.drain(..));
    }
}
