//! Fetches, which bring a waiting request's prefix from the disk to the host.
//!
//! ```text
//!        it arrives           the disk answers         the host has room           the workers answer
//! ToFind ─────────▶ Finding ──────────────────▶ Found ──────────────────▶ Reading ──────────────────▶ Idle
//!                                                 ▲          a block could not be read       │
//!                                                 └──────────────────────────────────────────┘
//! ```
//!
//! This module keeps each request's stage. [`finds`](super::finds) and [`reads`](super::reads) take
//! it from one to the next.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use super::jobs::DiskKey;
use super::state::{Disk, DiskState};
use crate::admission::Seconds;
use crate::chain::{BlockHash, Chain};
use crate::config::Layout;
use crate::error::Result;
use crate::ids::{AdapterId, GroupId};
use crate::index::Path;
use crate::pool::Pool;

/// How often a request asks, if what it had in memory keeps being evicted.
pub const MAX_FINDS: u8 = 3;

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
pub enum Stage {
    ToFind,
    Finding { job: u64, waits_until: Seconds },
    Found,
    Reading,
    Idle,
}

pub struct Fetch {
    pub request: String,
    pub hashes: Arc<[BlockHash]>,
    pub wanted: Wanted,
    pub stage: Stage,
    /// What the disk has said that it has, less what has been read.
    pub found: HashSet<Place>,
    pub expected: DiskHit,
    /// The hit in memory that the disk's answer builds on.
    pub builds_on: usize,
    /// The hit that the disk's answer allowed, whether or not it was worth reading.
    pub longest: usize,
    /// The hit in memory before the first read, if there has been one.
    pub read_from: Option<usize>,
    pub num_blocks_read: usize,
    pub num_finds: u8,
}

/// The waiting requests' fetches, which are numbered in order of arrival.
#[derive(Default)]
pub struct Fetches {
    pub all: BTreeMap<u64, Fetch>,
    numbers: HashMap<String, u64>,
    num_arrivals: u64,
    pub to_find: Vec<u64>,
    pub found: BTreeSet<u64>,
    /// Those of `found` whose turn has come in this step.
    pub in_turn: Vec<u64>,
    pub being_read: HashSet<DiskKey>,
    /// The blocks that have been or are being read for requests that still wait.
    pub num_blocks_read: usize,
    pub epoch: u64,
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

    pub fn set_stage(&mut self, number: u64, stage: Stage) -> &mut Fetch {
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

    pub fn stage(&self, number: u64) -> Option<Stage> {
        self.all.get(&number).map(|fetch| fetch.stage)
    }
}

impl Fetch {
    pub fn path<'a>(&self, layout: &'a Layout, pool: &'a Pool, max_tokens: usize) -> Path<'a> {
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

pub fn key_at(layout: &Layout, hashes: &[BlockHash], (group, position): Place) -> DiskKey {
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
}
