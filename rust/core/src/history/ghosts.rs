//! The ghost cache: which prefixes past requests have used, and when.
//!
//! A request that ends leaves one *entry* for each segment of its tokens. The index points some of
//! the segment's hashes at that entry: the first, the last, and one in every few between. A later
//! request looks its own hashes up to find the entries that it matches, and takes the matched part
//! out of each. That part counts as reused at the entry's age.
//!
//! For example, a first turn leaves entries for hashes 0..40 (its prompt) and 40..50 (its answer).
//! The second turn comes 30 ticks later and matches both to their ends. Both count as reused
//! at the age of 30, and the new prompt is classed as a second turn. Had it matched only 0..10,
//! those hashes would be classed as a shared start, and 10..40 would stay behind as abandoned.

mod saved;

use std::collections::VecDeque;
use std::mem;

use super::class::Class;
use super::ghost_index::{GhostIndex, Serial};
use super::hazard::{Hazards, HitDensity, NUM_BINS, bin, first_age};
use super::scan::ScanDetector;
use super::segment::Segment;
use super::shadow_lru::ShadowLru;
use super::tasks::Rewinds;
use crate::chain::{BlockHash, Chain};
use crate::config::{Layout, MAX_TAIL_TOKENS};
use crate::error::Result;

/// How many times the pool's tokens are remembered.
const POOLS_REMEMBERED: usize = 32;
/// The tokens from one indexed hash to the next, unless the pool is small enough to index more.
const INDEX_SPACING: usize = 512;
const MIN_INDEX_SLOTS: usize = 1 << 13;
const MAX_INDEX_SLOTS: usize = 1 << 26;
const INDEX_SLOTS_PER_ENTRY: usize = 4;

/// A segment of a past request. Its positions are counted in hashes.
struct Entry {
    /// The start of the part that no later request has reused.
    start: u32,
    end: u32,
    /// The segment's whole length.
    length: u32,
    /// The time at which its request ended.
    time: u32,
    class: Class,
    num_seen: u32,
    task_start: u32,
    num_repeats: u8,
    num_uses: u8,
    log_gap: f32,
}

/// The entries that a request matches, in order, each with the depth to which it matches.
pub struct Matches(Vec<(Serial, usize)>);

pub struct GhostCache {
    entries: VecDeque<Entry>,
    max_entries: usize,
    /// The number of entries that have been dropped, which is also the oldest entry's number.
    num_forgotten: u64,
    index: GhostIndex,
    /// The number of hashes from one indexed hash to the next.
    stride: usize,
    hash_block_size: usize,
    now: u64,
    hazards: Hazards,
    faded_at: u64,
    /// For each bin of ages, the number of the first entry that is not yet too old for it.
    frontiers: [u64; NUM_BINS - 1],
    /// A moving mean of how often a prompt that was continued had its answer repeated too.
    answer_reuse: f32,
    /// A moving mean of how often a prompt was continued from a little before its end.
    tail_edit_rate: f32,
    rewinds: Rewinds,
    scans: ScanDetector,
    lru: ShadowLru,
}

impl GhostCache {
    pub fn new(layout: &Layout) -> Self {
        let hash_block_size = layout.settings.hash_block_size;
        let sizes = layout.cached_groups().map(|(_, group)| group.block_size);
        let num_hashes = sizes.max().unwrap_or(0) / hash_block_size * layout.total_blocks();
        let remembered = num_hashes.saturating_mul(POOLS_REMEMBERED);
        let stride = (INDEX_SPACING / hash_block_size)
            .min(remembered / MIN_INDEX_SLOTS)
            .max(1);
        let num_slots = (remembered / stride).clamp(MIN_INDEX_SLOTS, MAX_INDEX_SLOTS);
        Self {
            entries: VecDeque::new(),
            max_entries: (num_slots / INDEX_SLOTS_PER_ENTRY).max(MIN_INDEX_SLOTS),
            num_forgotten: 0,
            index: GhostIndex::new(num_slots),
            stride,
            hash_block_size,
            now: 0,
            hazards: Hazards::new(),
            faded_at: 0,
            frontiers: [0; NUM_BINS - 1],
            answer_reuse: 1.0,
            tail_edit_rate: 1.0 / 16.0,
            rewinds: Rewinds::default(),
            scans: ScanDetector::default(),
            lru: ShadowLru::new(layout),
        }
    }

    pub fn now(&self) -> u64 {
        self.now
    }

    /// The age past which entries have been forgotten.
    pub fn horizon(&self) -> u32 {
        let oldest = self.entries.front().filter(|_| self.num_forgotten > 0);
        oldest.map_or(u32::MAX, |entry| entry.age(self.now))
    }

    /// The greatest age that LRU would hold now, or `None` if it would never have evicted anything.
    pub fn lru_lifetime(&self) -> Option<u32> {
        let oldest = self.entries.get(self.offset(self.lru.oldest() as Serial));
        (self.lru.oldest() > 0).then(|| oldest.map_or(0, |it| it.age(self.now)))
    }

    /// The number of matched hashes that LRU would hit.
    pub fn lru_depth(&self, matches: &Matches) -> usize {
        let mut depth = 0;
        for &(serial, reached) in &matches.0 {
            let offset = self.offset(serial);
            let Entry { start, end, .. } = self.entries[offset];
            let num_evicted = (self.lru).num_evicted_from(self.num_forgotten + offset as u64);
            // The part before `start` belongs to a later request, which may still be running.
            let held = end.saturating_sub(num_evicted).max(start) as usize;
            if held < reached {
                return depth.max(held);
            }
            depth = reached;
        }
        depth
    }

    /// Evicts from the shadow LRU what does not fit in `capacity` tokens.
    pub fn fit_lru(&mut self, capacity: usize) {
        while let Some(oldest) = self.entries.get(self.offset(self.lru.oldest() as Serial))
            && self.lru.drop_oldest(oldest.end - oldest.start, capacity)
        {}
    }

    /// The share of recent next turns that changed the end of the prompt before them.
    pub fn tail_edit_rate(&self) -> f32 {
        self.tail_edit_rate
    }

    /// The share of recent turns that went back to the start of their [task](super::tasks).
    pub fn rewind_rate(&self) -> f32 {
        self.rewinds.rate
    }

    pub fn are_answers_reused(&self) -> bool {
        self.answer_reuse > 0.25
    }

    pub fn hit_density(&mut self) -> HitDensity {
        let elapsed = self.now - mem::replace(&mut self.faded_at, self.now);
        self.hazards.fade(elapsed as u32);
        self.hazards.hit_density()
    }

    /// The hit densities by the evidence as it was last faded.
    pub fn unfaded_hit_density(&self) -> HitDensity {
        self.hazards.hit_density()
    }

    /// Matches the first `depth` hashes of `chain`. The first `num_cached` are in the tree, so they
    /// are known to have come before.
    pub fn find(
        &self,
        chain: &(impl Chain + ?Sized),
        depth: usize,
        num_cached: usize,
    ) -> Result<Matches> {
        let mut matches: Vec<(Serial, usize)> = Vec::new();
        let (mut reached, mut probed) = (0, 0);
        // The search goes two strides on, since the index may have dropped one hash early.
        while probed < depth.min(reached.max(num_cached) + 2 * self.stride) {
            probed += 1;
            let serial = self.index.get(&chain.hash_at(probed - 1)?);
            let entry = serial.and_then(|it| self.entries.get(self.offset(it)));
            let (Some(serial), Some(entry)) = (serial, entry) else {
                continue;
            };
            // A request that has an entry's last hash matches all of it, so the search jumps there.
            let end = entry.end as usize;
            if matches.pop_if(|last| last.0 == serial).is_none()
                && (probed..=depth).contains(&end)
                && self.index.get(&chain.hash_at(end - 1)?) == Some(serial)
            {
                probed = end;
            }
            reached = probed.max(end.min(num_cached));
            matches.push((serial, reached));
        }
        Ok(Matches(matches))
    }

    /// Counts what a prompt of `length` tokens reuses, and divides the request into segments.
    pub fn classify(
        &mut self,
        matches: &Matches,
        num_cached: usize,
        length: usize,
    ) -> Vec<Segment> {
        let (mut segments, mut num_turns, mut log_gap) = (Vec::new(), 0, 0.0);
        let end = length / self.hash_block_size;
        let (mut num_repeats, task_start) = (0, self.task_start(matches, end));
        for &(serial, reached) in &matches.0 {
            let entry = &self.entries[self.offset(serial)];
            let is_continued = entry.is_continued_at(reached);
            if entry.class != Class::ANSWER && entry.start < entry.end {
                log_gap = entry.log_gap_if_continued(self.now);
            }
            let num_uses = entry.num_uses.saturating_add(1);
            if entry.class.is_shared() || !(is_continued || entry.class == Class::ANSWER) {
                let repeats = entry.num_repeats_to(reached).max(1);
                Segment::shared(reached, num_uses, repeats).append_to(&mut segments);
                (num_turns, num_repeats) = (0, 0);
            } else {
                let adds_nothing = end <= entry.end as usize;
                num_repeats = entry.num_repeats_to(reached).max(adds_nothing.into());
                num_turns = num_uses;
            }
            self.count_reuse(serial, reached, matches);
        }
        self.tick();

        // A running request has these tokens, and it leaves its entries only when it ends.
        if num_cached > matches.depth() {
            match num_turns {
                0 => Segment::shared(num_cached, 1, 1).append_to(&mut segments),
                _ => num_turns = num_turns.saturating_add(1),
            }
        }
        let num_seen = matches.depth().max(num_cached);
        let num_added = length.saturating_sub(num_seen * self.hash_block_size);
        let own = Segment {
            end,
            class: match self.scans.observe(num_turns == 0 && num_added > length / 2) {
                true => Class::SCAN,
                false => Class::own(num_turns, num_added, log_gap),
            },
            num_repeats,
            task_start,
            num_seen,
            log_gap,
            num_uses: num_turns,
        };
        own.append_to(&mut segments);
        segments.push(Segment {
            end: usize::MAX,
            class: Class::ANSWER,
            ..own
        });
        segments
    }

    /// Adds the entries of a request that has ended with `depth` hashes published.
    pub fn insert<'a>(
        &mut self,
        segments: &[Segment],
        depth: usize,
        hash_at: impl Fn(usize) -> &'a BlockHash,
    ) {
        let mut start = 0;
        for segment in segments {
            let end = segment.end.min(depth);
            if start >= end {
                continue;
            }
            let serial = self.push(start, end, segment);
            let between = ((start + 2).next_multiple_of(self.stride)..end).step_by(self.stride);
            for depth in [start + 1].into_iter().chain(between).chain([end]) {
                let old = self.index.replace(hash_at(depth - 1), serial);
                let offset = old.filter(|&it| it != serial).map(|it| self.offset(it));
                if let Some(superseded) = offset.filter(|&it| it < self.entries.len()) {
                    self.cut(superseded, depth);
                }
            }
            start = end;
        }
    }

    /// Where the task of a prompt of `end` hashes started. That is `end`, unless the prompt retries
    /// a turn or repeats its answer.
    fn task_start(&self, matches: &Matches, end: usize) -> usize {
        let Some(&(serial, reached)) = matches.0.last() else {
            return end;
        };
        let is_answer = |entry: &Entry| entry.class == Class::ANSWER;
        let offset = self.offset(serial);
        let (entry, next) = (&self.entries[offset], self.entries.get(offset + 1));
        let is_whole = !entry.class.is_shared() && reached == entry.end as usize;
        // An answer that completed no hash has no entry, and is presumed to fare as others do.
        let repeats_short_answer = self.are_answers_reused() && !next.is_some_and(is_answer);
        match is_answer(entry) || (is_whole && (reached == end || repeats_short_answer)) {
            true => entry.task_start as usize,
            false => end,
        }
    }

    /// Counts an entry as reused up to the depth `reached`.
    fn count_reuse(&mut self, serial: Serial, reached: usize, matches: &Matches) {
        let offset = self.offset(serial);
        let before = self.entries[offset].weight();
        self.cut(offset, reached);
        let entry = &mut self.entries[offset];
        let (class, bin) = (entry.class, bin(entry.age(self.now)));
        self.hazards.reuse(class, bin, before - entry.weight());
        if !class.is_own() || entry.weight() == before {
            return;
        }
        entry.class = Class::ABANDONED;
        self.hazards.expose(entry.class, bin, entry.weight());
        let is_whole = entry.start == entry.end;
        let is_edited = !is_whole && entry.is_continued_at(reached);
        self.tail_edit_rate += (f32::from(is_edited) - self.tail_edit_rate) / 32.0;
        let tail = MAX_TAIL_TOKENS.div_ceil(self.hash_block_size);
        (self.rewinds).observe(entry.task_start as usize, entry.end as usize, reached, tail);
        let next = self.entries.get(offset + 1);
        if is_whole && next.is_some_and(|it| it.class == Class::ANSWER) {
            let is_repeated = matches.0.iter().any(|it| it.0 == serial.wrapping_add(1));
            self.answer_reuse += (f32::from(is_repeated) - self.answer_reuse) / 32.0;
        }
    }

    /// Takes the part before `depth` out of an entry. It now belongs to a later request.
    fn cut(&mut self, offset: usize, depth: usize) {
        let entry = &mut self.entries[offset];
        let before = entry.end - entry.start;
        entry.start = (depth as u32).clamp(entry.start, entry.end);
        (self.lru).resize(
            self.num_forgotten + offset as u64,
            before,
            entry.end - entry.start,
        );
    }

    /// Advances the time by one tick, and counts the entries that so enter their next bin of ages.
    fn tick(&mut self) {
        self.now += 1;
        for (bin, frontier) in self.frontiers.iter_mut().enumerate() {
            *frontier = self.num_forgotten.max(*frontier);
            while let Some(entry) = self.entries.get((*frontier - self.num_forgotten) as usize)
                && entry.age(self.now) >= first_age(bin + 1)
            {
                self.hazards.expose(entry.class, bin, entry.weight());
                self.hazards.expose(entry.class, bin + 1, entry.weight());
                *frontier += 1;
            }
        }
    }

    fn push(&mut self, start: usize, end: usize, segment: &Segment) -> Serial {
        if self.entries.len() == self.max_entries {
            let forgotten = self.entries.pop_front().expect("the ghost cache is full");
            if self.lru.oldest() == self.num_forgotten {
                self.lru.drop_oldest(forgotten.end - forgotten.start, 0);
            }
            self.num_forgotten += 1;
        } else if self.entries.len() == self.entries.capacity() {
            let room = self.max_entries - self.entries.len();
            (self.entries).reserve_exact(room.min(self.entries.len() + 64));
        }
        self.hazards.expose(segment.class, 0, 1.0);
        self.entries.push_back(Entry {
            start: start as u32,
            end: end as u32,
            length: (end - start) as u32,
            time: self.now as u32,
            class: segment.class,
            num_seen: segment.num_seen as u32,
            task_start: segment.task_start as u32,
            num_repeats: segment.num_repeats,
            num_uses: segment.num_uses,
            log_gap: segment.log_gap,
        });
        let number = self.num_forgotten + self.entries.len() as u64 - 1;
        self.lru.resize(number, 0, (end - start) as u32);
        number as Serial
    }

    /// An entry's offset in `entries`. It is out of range if the entry has been forgotten.
    fn offset(&self, serial: Serial) -> usize {
        serial.wrapping_sub(self.num_forgotten as Serial) as usize
    }
}

impl Matches {
    /// The number of hashes that have been seen before.
    pub fn depth(&self) -> usize {
        self.0.last().map_or(0, |&(_, reached)| reached)
    }
}

impl Entry {
    fn age(&self, now: u64) -> u32 {
        (now as u32).wrapping_sub(self.time)
    }

    /// The conversation's mean log gap if its next turn comes now. The last four gaps count most.
    fn log_gap_if_continued(&self, now: u64) -> f32 {
        let latest = (1.0 + self.age(now) as f32).log2();
        self.log_gap + (latest - self.log_gap) / f32::from(self.num_uses.min(3) + 1)
    }

    /// Whether a request that matches up to `reached` is the next turn. A chat template may rewrite
    /// a prompt's last tokens.
    fn is_continued_at(&self, reached: usize) -> bool {
        self.end.saturating_sub(reached as u32) <= self.length / 8
    }

    /// The share of the segment that no later request has reused.
    fn weight(&self) -> f32 {
        (self.end - self.start) as f32 / self.length as f32
    }

    /// The number of repeats, with that of a request which matches up to `reached`. A conversation
    /// matches further at each turn, and so has none.
    fn num_repeats_to(&self, reached: usize) -> u8 {
        match reached <= self.num_seen as usize {
            true => self.num_repeats.saturating_add(1),
            false => 0,
        }
    }
}

#[cfg(test)]
#[path = "ghosts_tests.rs"]
mod tests;
