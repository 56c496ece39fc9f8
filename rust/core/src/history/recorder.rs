//! Follows each request from its start to its end, for the ghost cache and the miss counts.

use std::mem;

use hashbrown::HashMap;

use super::class::Class;
use super::ghosts::{GhostCache, Matches};
use super::misses::{Loss, Losses, Misses};
use super::segment::Segment;
use crate::chain::{BlockHash, Chain};
use crate::config::Layout;
use crate::error::Result;
use crate::requests::{PerTable, TableId};

/// What the cache has of a request that is starting, in tokens.
#[derive(Clone, Copy)]
pub struct Found {
    pub length: usize,
    /// The length of its hit, the tiers' blocks included.
    pub hit: usize,
    /// The part of that hit which it starts without, because it was not loaded from its tier.
    pub not_loaded: usize,
    /// The length of the prefix that full attention has. It is at least the hit.
    pub cached: usize,
    /// The length of the longest hit that the request could have had. It is at least `cached`.
    pub reusable: usize,
    /// Whether its misses count.
    pub is_counted: bool,
}

/// How a new request has fared, and how it would have under LRU. All but the last count tokens.
#[derive(Debug, Clone, Copy)]
pub struct Outcome {
    pub length: usize,
    /// The length of the prefix that earlier requests have had.
    pub reused: usize,
    /// The part of that which full attention has cached.
    pub hit: usize,
    /// The part of that which LRU would have cached.
    pub lru_hit: usize,
    /// The length of the start that other prompts have shared, unlike its own earlier turns.
    pub shared: usize,
    /// The greatest age that LRU would hold, in ticks.
    pub lru_lifetime: u64,
}

/// A starting request, compared with the history.
pub struct Comparison {
    found: Found,
    matches: Matches,
    /// The length of the prefix that some request has had before.
    seen: usize,
    /// The hashes from the hit up to `seen`, if any prefix has had a [`Loss`].
    maybe_lost: Vec<BlockHash>,
}

#[derive(Default)]
struct Running {
    segments: Vec<Segment>,
    is_preempted: bool,
}

pub struct History {
    pub ghosts: GhostCache,
    /// The pool's count of evictions when a request was last freed.
    pub num_evicted: u64,
    losses: Losses,
    pub misses: Misses,
    running: PerTable<Running>,
    /// The segments of preempted requests, by name. To resume is no sign of reuse, so a request
    /// keeps the classes of its first start.
    preempted: HashMap<String, Vec<Segment>>,
}

impl History {
    pub fn new(layout: &Layout) -> Self {
        Self {
            ghosts: GhostCache::new(layout),
            num_evicted: 0,
            losses: Losses::new(layout.num_blocks),
            misses: Misses::default(),
            running: PerTable::default(),
            preempted: HashMap::new(),
        }
    }

    /// Whether the pool has ever been too small for all that has been requested.
    pub fn has_overflowed(&self) -> bool {
        self.ghosts.lru_lifetime().is_some()
    }

    /// Empties the shadow LRU, since a reset would have emptied a real one too.
    pub fn on_reset(&mut self) {
        self.ghosts.fit_lru(0);
    }

    pub fn on_losses(&mut self, losses: Vec<(BlockHash, Loss)>) {
        (losses.iter()).for_each(|(hash, loss)| self.losses.insert(hash, *loss));
    }

    /// Compares a request with the history. It reads the chain, which can fail, and changes
    /// nothing.
    pub fn compare(
        &self,
        layout: &Layout,
        chain: &(impl Chain + ?Sized),
        found: Found,
    ) -> Result<Comparison> {
        let depth = chain.num_hashes().min(layout.depth_of(found.length));
        let matches = (self.ghosts).find(chain, depth, layout.depth_of(found.cached))?;
        let matched = layout.align_down(matches.depth() * layout.settings.hash_block_size);
        let seen = matched.clamp(found.cached, found.reusable);
        let suspects = match self.losses.is_empty() {
            true => 0..0,
            false => layout.depth_of(found.hit)..layout.depth_of(seen),
        };
        Ok(Comparison {
            maybe_lost: chain.read(suspects)?,
            found,
            matches,
            seen,
        })
    }

    /// Learns from a starting request's comparison, and counts its misses.
    /// A request that resumes, or may not read the cache, has no outcome.
    pub fn on_start(
        &mut self,
        layout: &Layout,
        name: &str,
        table: TableId,
        compared: Comparison,
    ) -> Option<Outcome> {
        let (found, seen) = (compared.found, compared.seen);
        let resumed = self.preempted.remove(name);
        let is_new = resumed.is_none() && found.is_counted;
        let mut outcome = is_new.then(|| self.outcome(layout, &compared));
        let (matches, num_cached) = (&compared.matches, layout.depth_of(found.cached));
        let classify = || self.ghosts.classify(matches, num_cached, found.length);
        let segments = resumed.unwrap_or_else(classify);
        let last_shared = segments.iter().rfind(|segment| segment.class.is_shared());
        if let Some((outcome, shared)) = outcome.as_mut().zip(last_shared) {
            outcome.shared = shared.end * layout.settings.hash_block_size;
        }
        self.running.entry(table).segments = segments;

        // The first block that was lost makes all after it useless.
        let mut first_loss = None;
        for (index, hash) in compared.maybe_lost.iter().enumerate() {
            let position = layout.align_down(found.hit + index * layout.settings.hash_block_size);
            first_loss = first_loss.or(self.losses.remove(hash).map(|loss| (position, loss)));
        }
        if found.is_counted {
            let lost_from = first_loss.map_or(seen, |(position, _)| position);
            let cached = found.cached.min(lost_from);
            self.misses.not_loaded += found.not_loaded as u64;
            self.misses.state_missing += (cached - found.hit) as u64;
            self.misses.evicted += (lost_from - cached) as u64;
            match first_loss {
                Some((_, Loss::GivenAway)) => self.misses.given_away += (seen - lost_from) as u64,
                Some((_, Loss::NotStored)) => self.misses.not_stored += (seen - lost_from) as u64,
                None => {}
            }
            self.misses.never_seen += (found.reusable - seen) as u64;
            self.misses.unaligned_tail += found.length.saturating_sub(found.reusable) as u64;
        }
        outcome
    }

    fn outcome(&self, layout: &Layout, compared: &Comparison) -> Outcome {
        let tokens = |depth| layout.align_down(depth * layout.settings.hash_block_size);
        // The tokens past the matches are a running request's, which any policy would hit.
        let reused = tokens(compared.matches.depth()).min(compared.seen);
        Outcome {
            length: compared.found.length,
            reused,
            shared: 0,
            hit: compared.found.cached.min(reused),
            lru_hit: tokens(self.ghosts.lru_depth(&compared.matches)).min(reused),
            lru_lifetime: self
                .ghosts
                .lru_lifetime()
                .map_or(self.ghosts.now(), u64::from),
        }
    }

    /// Keeps a running request's segments until it resumes. Call it before the request is freed.
    pub fn on_preempt(&mut self, name: &str, table: TableId) {
        let running = self.running.entry(table);
        running.is_preempted = true;
        (self.preempted).insert(name.to_owned(), running.segments.clone());
    }

    /// Drops the segments that were kept for a preempted request, if there are any.
    #[inline]
    pub fn on_dequeue(&mut self, name: &str) {
        self.preempted.remove(name);
    }

    /// Whether a table is a request's. Other tables only hold blocks for the worker.
    pub fn follows(&self, table: TableId) -> bool {
        (self.running.get(table)).is_some_and(|running| !running.segments.is_empty())
    }

    /// The class of a running request's tokens up to the depth `end`.
    pub fn class_at(&self, table: TableId, end: usize) -> Class {
        let running = self.running.get(table);
        let segments = running.map_or(&[][..], |running| &running.segments);
        // An answer that the next turn will repeat is as valuable as its prompt.
        let is_own = |class: &Class| *class != Class::ANSWER || !self.ghosts.are_answers_reused();
        let last_own = segments.iter().map(|segment| segment.class).rfind(is_own);
        let found = segments.iter().find(|segment| segment.end >= end);
        let class = found.map(|segment| segment.class).filter(is_own);
        class.or(last_own).unwrap_or(Class::ANSWER)
    }

    /// Records a request that is freed with `depth` hashes published, and returns its segments.
    /// `room` is the tokens that the free blocks could hold.
    pub fn on_free<'a>(
        &mut self,
        table: TableId,
        depth: usize,
        room: usize,
        hash_at: impl Fn(usize) -> &'a BlockHash,
    ) -> Vec<Segment> {
        let running = mem::take(self.running.entry(table));
        self.ghosts.fit_lru(room);
        if !running.is_preempted {
            self.ghosts.insert(&running.segments, depth, hash_at);
        }
        running.segments
    }
}
