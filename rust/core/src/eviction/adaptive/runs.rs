//! The evictable blocks, grouped into runs and queues so that the lowest score is cheap to find.
//!
//! A *run* is a batch of blocks that became evictable together. They have one age and one score,
//! and are evicted from the run's tail, which is the end of their prefix. Each queue holds its runs
//! in order of age. Hit density tends to rise with age and then fall, so a queue's lowest score is
//! at one of its ends, and only those two runs are compared.

use std::collections::{BTreeMap, BTreeSet};

use crate::eviction::messages::Queue;
use crate::history::{Class, HitDensity};
use crate::ids::BlockId;
use crate::ring::{Links, Ring};

/// The factor by which each doubling of a priority's number divides the score.
const PRIORITY_FACTOR: f32 = 8.0;

type RunId = u32;

/// The queue for blocks of a class, from a request with this priority.
pub fn scored_queue(class: Class, priority: i16) -> Queue {
    let bit_length = (i16::BITS - priority.unsigned_abs().leading_zeros()) as i8;
    Queue::Scored(class, -bit_length * priority.signum() as i8)
}

#[derive(Clone, Copy)]
struct Run {
    blocks: Ring,
    /// The time at which it became evictable. It wraps around after four billion admissions.
    since: u32,
    queue: Queue,
    /// Whether something depends on its tail, so that it is set aside.
    is_blocked: bool,
}

/// Runs by the time at which they became evictable.
type ByAge = BTreeSet<(u32, RunId)>;

pub struct Runs {
    links: Links,
    /// The run of each evictable block.
    run_of: Vec<RunId>,
    runs: Vec<Run>,
    vacant: Vec<RunId>,
    queues: BTreeMap<Queue, ByAge>,
    blocked: ByAge,
    /// The run that the current batch has started, if it has.
    growing: Option<RunId>,
    /// The run with the lowest score, remembered until something changes.
    lowest: Option<RunId>,
    hit_density: HitDensity,
    now: u32,
    /// The greatest age that the history remembers. Older runs score 0.
    horizon: u32,
}

impl Runs {
    pub fn new(num_blocks: usize) -> Self {
        Self {
            links: Links::new(num_blocks),
            run_of: vec![0; num_blocks],
            runs: Vec::new(),
            vacant: Vec::new(),
            queues: BTreeMap::new(),
            blocked: ByAge::new(),
            growing: None,
            lowest: None,
            hit_density: HitDensity::default(),
            now: 0,
            horizon: u32::MAX,
        }
    }

    pub fn set_hit_density(&mut self, hit_density: HitDensity) {
        (self.hit_density, self.lowest) = (hit_density, None);
    }

    pub fn set_time(&mut self, now: u32, horizon: u32) {
        (self.now, self.horizon) = (now, horizon);
        (self.growing, self.lowest) = (None, None);
    }

    /// Adds a block to the growing run, or starts one in `queue`.
    pub fn insert(&mut self, block: BlockId, queue: Queue) {
        let run = self.growing.unwrap_or_else(|| self.start_run(queue));
        self.growing = Some(run);
        self.push(run, block);
    }

    pub fn end_run(&mut self) {
        self.growing = None;
    }

    pub fn remove(&mut self, block: BlockId) {
        let id = self.run_of[block as usize];
        let run = &mut self.runs[id as usize];
        let was_tail = run.blocks.oldest() == Some(block);
        self.links.remove(&mut run.blocks, block);
        if run.blocks == Ring::EMPTY {
            self.unlist(id);
            self.vacant.push(id);
            self.growing.take_if(|growing| *growing == id);
        } else if was_tail && run.is_blocked {
            self.change(id, |it| it.is_blocked = false);
        } else if let Queue::Scored(class, level) = run.queue
            && !was_tail
            && class.is_own()
        {
            // A hit has taken the run's head, so the rest is a branch that it did not follow.
            self.change(id, |it| it.queue = Queue::Scored(Class::ABANDONED, level));
        }
    }

    /// Moves a block to a run of its own in the evict-first queue.
    pub fn demote(&mut self, block: BlockId) {
        if self.runs[self.run_of[block as usize] as usize].queue != Queue::EvictFirst {
            self.remove(block);
            let run = self.start_run(Queue::EvictFirst);
            self.push(run, block);
        }
    }

    /// Sets aside the run whose tail is `block`, or puts it back in its queue.
    pub fn set_blocked(&mut self, block: BlockId, is_blocked: bool) {
        let id = self.run_of[block as usize];
        if self.runs[id as usize].is_blocked != is_blocked && self.tail(id) == Some(block) {
            self.change(id, |it| it.is_blocked = is_blocked);
        }
    }

    /// The tail of each blocked run, from the oldest.
    pub fn blocked_tails(&self) -> impl Iterator<Item = BlockId> {
        self.blocked.iter().filter_map(|&(_, id)| self.tail(id))
    }

    /// The tail of the lowest-scoring run, of those at the ends of the queues.
    pub fn lowest_tail(&mut self) -> Option<BlockId> {
        self.lowest = self.lowest.or_else(|| self.find_lowest());
        self.tail(self.lowest?)
    }

    /// Every block, from the lowest score.
    pub fn order(&self) -> Vec<BlockId> {
        let listed = self.queues.values().flatten().chain(&self.blocked);
        let mut runs: Vec<_> = listed.map(|&(_, id)| (self.rank(id), id)).collect();
        runs.sort_unstable();
        let rings = runs.iter().map(|&(_, id)| self.runs[id as usize].blocks);
        rings.flat_map(|ring| self.links.iter(ring)).collect()
    }

    fn tail(&self, id: RunId) -> Option<BlockId> {
        self.runs[id as usize].blocks.oldest()
    }

    fn find_lowest(&self) -> Option<RunId> {
        if let Some(&(_, id)) = self.queues.get(&Queue::EvictFirst).and_then(ByAge::last) {
            return Some(id);
        }
        let ends = self.queues.values().flat_map(|it| [it.first(), it.last()]);
        (ends.flatten().map(|&(_, id)| id)).min_by_key(|&id| self.rank(id))
    }

    /// A sort key for a run: its score, and then its youth.
    fn rank(&self, id: RunId) -> (u32, u32) {
        let run = &self.runs[id as usize];
        let age = self.now.wrapping_sub(run.since);
        let score = match run.queue {
            _ if run.is_blocked => f32::INFINITY,
            Queue::EvictFirst => return (0, 0),
            _ if age > self.horizon => 0.0,
            Queue::Scored(class, 0) => self.hit_density.of(class, age),
            Queue::Scored(class, level) => {
                self.hit_density.of(class, age) * PRIORITY_FACTOR.powi(level.into())
            }
            Queue::FreedMidRequest => self.hit_density.best(age),
        };
        // Floats that are not negative sort as their bits do.
        (score.to_bits(), !age)
    }

    fn start_run(&mut self, queue: Queue) -> RunId {
        let run = Run {
            blocks: Ring::EMPTY,
            since: self.now,
            queue,
            is_blocked: false,
        };
        let id = self.vacant.pop().unwrap_or(self.runs.len() as RunId);
        match self.runs.get_mut(id as usize) {
            Some(vacant) => *vacant = run,
            None => self.runs.push(run),
        }
        self.list(id);
        id
    }

    fn push(&mut self, id: RunId, block: BlockId) {
        self.links.push(&mut self.runs[id as usize].blocks, block);
        self.run_of[block as usize] = id;
    }

    fn change(&mut self, id: RunId, change: impl FnOnce(&mut Run)) {
        self.unlist(id);
        change(&mut self.runs[id as usize]);
        self.list(id);
    }

    fn list(&mut self, id: RunId) {
        let run = self.runs[id as usize];
        match run.is_blocked {
            true => self.blocked.insert((run.since, id)),
            false => (self.queues.entry(run.queue).or_default()).insert((run.since, id)),
        };
        self.lowest = None;
    }

    fn unlist(&mut self, id: RunId) {
        let run = self.runs[id as usize];
        if run.is_blocked {
            self.blocked.remove(&(run.since, id));
        } else {
            let queue = (self.queues.get_mut(&run.queue)).expect("a run is in its queue");
            queue.remove(&(run.since, id));
            if queue.is_empty() {
                self.queues.remove(&run.queue);
            }
        }
        self.lowest = None;
    }
}
