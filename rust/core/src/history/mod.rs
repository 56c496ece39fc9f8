//! What requests have used, whether or not it is still cached.
//!
//! A request that ends leaves a *visit* for each stretch of its tokens, and marks some of the
//! stretch's hashes with it. A later request follows the marks, and takes what it shares out of
//! those visits. Time counts admissions.

mod class;
mod marks;
mod novelty;
mod odds;

use std::collections::VecDeque;
use std::mem;

pub use class::Class;
use hashbrown::HashSet;
use marks::{Marks, Serial, fingerprint};
use novelty::Novelty;
pub use odds::Worth;
use odds::{NUM_BINS, Odds, bin, first_age};

use crate::{BlockHash, Chain, Layout, Result};

/// How many pools' worth of tokens are remembered.
const POOLS_REMEMBERED: usize = 32;
/// Tokens from one mark to the next, unless the pool is small enough to mark every hash.
const MARK_SPACING: usize = 512;
const MIN_MARKS: usize = 1 << 13;
const MAX_MARKS: usize = 1 << 26;
const MARKS_FOR_A_VISIT: usize = 4;

/// The tokens of a request from the previous stretch's end, or its first.
#[derive(Debug, Clone, Copy)]
pub struct Stretch {
    /// In hashes.
    pub end: usize,
    pub class: Class,
    /// How many earlier requests led up to it.
    num_uses: u8,
    pace: f32,
}

/// Positions are in hashes.
struct Visit {
    /// What lay before this has been visited again since.
    start: u32,
    end: u32,
    /// As it was made.
    length: u32,
    /// When it was made.
    time: u32,
    class: Class,
    num_uses: u8,
    pace: f32,
}

/// How far a chain follows each visit, first to last.
pub struct Trail(Vec<(Serial, usize)>);

pub struct History {
    visits: VecDeque<Visit>,
    max_visits: usize,
    /// The number of the oldest visit.
    num_forgotten: u64,
    marks: Marks,
    /// Hashes from one mark to the next.
    stride: usize,
    hash_size: usize,
    /// The fingerprints of blocks that went with their memory: the latest, and those before.
    given_away: [HashSet<u64>; 2],
    num_blocks: usize,
    now: u64,
    odds: Odds,
    faded_at: u64,
    /// By bin of ages: the number of the first visit that has not outlived it.
    frontiers: [u64; NUM_BINS - 1],
    /// Of late, how often a prompt that was continued had its answer repeated too.
    answer_reuse: f32,
    novelty: Novelty,
}

impl History {
    pub fn new(layout: &Layout) -> Self {
        let hash_size = layout.settings.hash_size;
        let sizes = layout.cached_groups().map(|(_, group)| group.block_size);
        let num_hashes = sizes.max().unwrap_or(0) / hash_size * layout.num_blocks;
        let remembered = num_hashes.saturating_mul(POOLS_REMEMBERED);
        let stride = (MARK_SPACING / hash_size)
            .min(remembered / MIN_MARKS)
            .max(1);
        let num_marks = (remembered / stride).clamp(MIN_MARKS, MAX_MARKS);
        Self {
            visits: VecDeque::new(),
            max_visits: (num_marks / MARKS_FOR_A_VISIT).max(MIN_MARKS),
            num_forgotten: 0,
            marks: Marks::new(num_marks),
            stride,
            hash_size,
            given_away: Default::default(),
            num_blocks: layout.num_blocks,
            now: 0,
            odds: Odds::new(),
            faded_at: 0,
            frontiers: [0; NUM_BINS - 1],
            answer_reuse: 1.0,
            novelty: Novelty::default(),
        }
    }

    /// How many requests have been admitted.
    pub fn now(&self) -> u64 {
        self.now
    }

    /// The age past which visits have been forgotten.
    pub fn horizon(&self) -> u32 {
        let oldest = self.visits.front().filter(|_| self.num_forgotten > 0);
        oldest.map_or(u32::MAX, |visit| visit.age(self.now))
    }

    pub fn are_answers_reused(&self) -> bool {
        self.answer_reuse > 0.25
    }

    /// What blocks are worth, by the evidence so far.
    pub fn worth(&mut self) -> Worth {
        self.odds
            .fade((self.now - mem::replace(&mut self.faded_at, self.now)) as u32);
        self.odds.worth()
    }

    /// Follows the first `depth` hashes of `chain`, of which `num_cached` are known to have come
    /// before.
    pub fn follow(
        &self,
        chain: &(impl Chain + ?Sized),
        depth: usize,
        num_cached: usize,
    ) -> Result<Trail> {
        let mut trail: Vec<(Serial, usize)> = Vec::new();
        let (mut reached, mut probed) = (0, 0);
        // One mark may have been forgotten before those around it.
        while probed < depth.min(reached.max(num_cached) + 2 * self.stride) {
            probed += 1;
            let mark = self.marks.get(&chain.hash_at(probed - 1)?);
            let Some((serial, visit)) = mark.and_then(|it| Some((it, self.visit(it)?))) else {
                continue;
            };
            let end = visit.end as usize;
            if trail.pop_if(|last| last.0 == serial).is_none()
                && (probed..=depth).contains(&end)
                && self.marks.get(&chain.hash_at(end - 1)?) == Some(serial)
            {
                probed = end;
            }
            reached = probed.max(end.min(num_cached));
            trail.push((serial, reached));
        }
        Ok(Trail(trail))
    }

    /// Admits a prompt of `length` tokens that followed `trail`, and divides it into stretches.
    pub fn admit(&mut self, trail: &Trail, num_cached: usize, length: usize) -> Vec<Stretch> {
        let (mut stretches, mut num_turns) = (Vec::new(), 0);
        let mut pace = 0.0;
        for &(serial, reached) in &trail.0 {
            let place = self.place(serial);
            let visit = &mut self.visits[place];
            let num_left = visit.end.saturating_sub(reached as u32);
            // A chat template may rewrite a prompt's last tokens in the next turn.
            let is_continued = num_left <= visit.length / 8;
            if visit.class != Class::ANSWER && visit.start < visit.end {
                pace = visit.pace_until(self.now);
            }
            let num_uses = visit.num_uses.saturating_add(1);
            if visit.class.is_shared() || !(is_continued || visit.class == Class::ANSWER) {
                Stretch::shared(reached, num_uses).append_to(&mut stretches);
                num_turns = 0;
            } else {
                num_turns = num_uses;
            }
            let (class, bin, before) = (visit.class, bin(visit.age(self.now)), visit.weight());
            visit.cut(reached);
            self.odds.reuse(class, bin, before - visit.weight());
            if class.is_own() && visit.weight() < before {
                visit.class = Class::LEFTOVER;
                self.odds.cross(visit.class, bin, visit.weight());
                let next = self.visits.get(place + 1).filter(|_| num_left == 0);
                if next.is_some_and(|it| it.class == Class::ANSWER) {
                    let is_repeated = trail.0.iter().any(|it| it.0 == serial.wrapping_add(1));
                    self.answer_reuse += (f32::from(is_repeated) - self.answer_reuse) / 32.0;
                }
            }
        }
        self.grow_older();
        if num_cached > trail.depth() {
            // A running request has it, and leaves its visits only when it ends.
            match num_turns {
                0 => Stretch::shared(num_cached, 1).append_to(&mut stretches),
                _ => num_turns = num_turns.saturating_add(1),
            }
        }
        let num_added = length.saturating_sub(trail.depth().max(num_cached) * self.hash_size);
        let is_new = num_turns == 0 && num_added > length / 2;
        let own = Stretch {
            end: length / self.hash_size,
            class: match self.novelty.is_burst(is_new) {
                true => Class::BURST,
                false => Class::own(num_turns, num_added, pace),
            },
            pace,
            num_uses: num_turns,
        };
        own.append_to(&mut stretches);
        let answer = Stretch {
            end: usize::MAX,
            class: Class::ANSWER,
            ..own
        };
        stretches.push(answer);
        stretches
    }

    /// A request has ended, with `depth` hashes published.
    pub fn leave<'a>(
        &mut self,
        stretches: &[Stretch],
        depth: usize,
        hash_at: impl Fn(usize) -> &'a BlockHash,
    ) {
        let mut start = 0;
        for stretch in stretches {
            let end = stretch.end.min(depth);
            if start < end {
                let serial = self.push(start, end, stretch);
                let between = ((start + 2).next_multiple_of(self.stride)..end).step_by(self.stride);
                for depth in [start + 1].into_iter().chain(between).chain([end]) {
                    let old = self.marks.replace(hash_at(depth - 1), serial);
                    let place = old.filter(|&it| it != serial).map(|it| self.place(it));
                    if let Some(visit) = place.and_then(|it| self.visits.get_mut(it)) {
                        visit.cut(depth);
                    }
                }
                start = end;
            }
        }
    }

    /// The block that ends with `hash` has gone with its memory.
    pub fn give_away(&mut self, hash: &BlockHash) {
        let [latest, earlier] = &mut self.given_away;
        if latest.len() >= self.num_blocks {
            *earlier = mem::take(latest);
        }
        latest.insert(fingerprint(hash));
    }

    pub fn has_given_away(&self) -> bool {
        self.given_away.iter().any(|set| !set.is_empty())
    }

    /// Whether that block was given away. It is being computed again, so this is forgotten.
    pub fn take_back(&mut self, hash: &BlockHash) -> bool {
        let (print, [latest, earlier]) = (fingerprint(hash), &mut self.given_away);
        latest.remove(&print) | earlier.remove(&print)
    }

    /// Lets one admission pass, and counts the visits that it takes into the next bin of ages.
    fn grow_older(&mut self) {
        self.now += 1;
        for (bin, frontier) in self.frontiers.iter_mut().enumerate() {
            *frontier = self.num_forgotten.max(*frontier);
            while let Some(visit) = self.visits.get((*frontier - self.num_forgotten) as usize)
                && visit.age(self.now) >= first_age(bin + 1)
            {
                self.odds.cross(visit.class, bin, visit.weight());
                self.odds.cross(visit.class, bin + 1, visit.weight());
                *frontier += 1;
            }
        }
    }

    fn push(&mut self, start: usize, end: usize, stretch: &Stretch) -> Serial {
        if self.visits.len() == self.max_visits {
            self.visits.pop_front();
            self.num_forgotten += 1;
        } else if self.visits.len() == self.visits.capacity() {
            let room = self.max_visits - self.visits.len();
            (self.visits).reserve_exact(room.min(self.visits.len() + 64));
        }
        self.odds.cross(stretch.class, 0, 1.0);
        self.visits.push_back(Visit {
            start: start as u32,
            end: end as u32,
            length: (end - start) as u32,
            time: self.now as u32,
            class: stretch.class,
            num_uses: stretch.num_uses,
            pace: stretch.pace,
        });
        (self.num_forgotten + self.visits.len() as u64 - 1) as Serial
    }

    fn visit(&self, serial: Serial) -> Option<&Visit> {
        self.visits.get(self.place(serial))
    }

    fn place(&self, serial: Serial) -> usize {
        serial.wrapping_sub(self.num_forgotten as Serial) as usize
    }
}

impl Trail {
    /// How many hashes it has followed.
    pub fn depth(&self) -> usize {
        self.0.last().map_or(0, |&(_, reached)| reached)
    }
}

impl Visit {
    fn age(&self, now: u64) -> u32 {
        (now as u32).wrapping_sub(self.time)
    }

    /// Its conversation's pace, if the next turn comes `now`. The last four pauses count most.
    fn pace_until(&self, now: u64) -> f32 {
        let pause = (1.0 + self.age(now) as f32).log2();
        self.pace + (pause - self.pace) / f32::from(self.num_uses.min(3) + 1)
    }

    /// The part of it that no later request has taken.
    fn weight(&self) -> f32 {
        (self.end - self.start) as f32 / self.length as f32
    }

    /// Hands what lies before `depth` to a later request.
    fn cut(&mut self, depth: usize) {
        self.start = (depth as u32).clamp(self.start, self.end);
    }
}

impl Stretch {
    fn shared(end: usize, num_uses: u8) -> Self {
        Self {
            end,
            class: Class::shared(num_uses),
            pace: 0.0,
            num_uses,
        }
    }

    fn append_to(self, stretches: &mut Vec<Self>) {
        if stretches.last().is_none_or(|last| last.end < self.end) {
            stretches.pop_if(|last| last.class == self.class);
            stretches.push(self);
        }
    }
}
