//! The evictable blocks, grouped into runs and queues so that the next victim is cheap to find.
//!
//! A *run* is a batch of blocks that became evictable together. They have one age and one score,
//! and are evicted from the run's tail, which is the end of their prefix.

use std::collections::{BTreeMap, BTreeSet};

use super::reserves::Reserves;
use crate::block_list::{BlockList, Links};
use crate::eviction::messages::Queue;
use crate::history::Class;
use crate::ids::BlockId;

pub type RunId = u32;

#[derive(Clone, Copy)]
struct Run {
    blocks: BlockList,
    /// The time at which it became evictable.
    since: u64,
    queue: Queue,
    /// Whether something depends on its tail, so that it is set aside.
    is_blocked: bool,
}

/// Runs by the time at which they became evictable.
pub type ByAge = BTreeSet<(u64, RunId)>;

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
    /// The run to evict from next, remembered until something changes.
    chosen: Option<RunId>,
    reserves: Reserves,
    now: u64,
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
            chosen: None,
            reserves: Reserves::new(),
            now: 0,
        }
    }

    pub fn now(&self) -> u64 {
        self.now
    }

    pub fn set_time(&mut self, now: u64) {
        (self.now, self.growing, self.chosen) = (now, None, None);
    }

    /// The runs that are not blocked. No queue is empty.
    pub fn queues(&self) -> &BTreeMap<Queue, ByAge> {
        &self.queues
    }

    pub fn reserves(&self) -> &Reserves {
        &self.reserves
    }

    /// A run's queue, and the time at which it became evictable.
    pub fn queue_and_time(&self, id: RunId) -> (Queue, u64) {
        let run = &self.runs[id as usize];
        (run.queue, run.since)
    }

    pub fn queue_of(&self, block: BlockId) -> Queue {
        self.runs[self.run_of[block as usize] as usize].queue
    }

    /// A run's blocks, from its tail.
    pub fn blocks(&self, id: RunId) -> impl Iterator<Item = BlockId> {
        self.links.iter(self.runs[id as usize].blocks)
    }

    /// Adds a block to the growing run, or starts one in `queue`.
    pub fn insert(&mut self, block: BlockId, queue: Queue) {
        let run = self.growing.unwrap_or_else(|| self.start_run(queue));
        self.growing = Some(run);
        self.push(run, block);
    }

    /// Adds a block to the run of age 0 in `queue`, and leaves the growing run as it is.
    pub fn insert_aside(&mut self, block: BlockId, queue: Queue) {
        let youngest = self.queues.get(&queue).and_then(ByAge::last);
        let run = youngest.filter(|it| it.0 == self.now).map(|it| it.1);
        let run = run.unwrap_or_else(|| self.start_run(queue));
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
        self.reserves.count(run.queue, -1);
        if run.blocks == BlockList::EMPTY {
            self.unlist(id);
            self.vacant.push(id);
            self.growing.take_if(|growing| *growing == id);
        } else if was_tail && run.is_blocked {
            self.change(id, |it| it.is_blocked = false);
        } else if let Queue::Scored { class, .. } = run.queue
            && !was_tail
            && class.is_own()
        {
            // A hit has taken the run's head, so the rest is a branch that it did not follow.
            self.change(id, |run| {
                if let Queue::Scored { class, .. } = &mut run.queue {
                    *class = Class::ABANDONED;
                }
            });
        }
    }

    pub fn replace(&mut self, old: BlockId, new: BlockId) {
        let id = self.run_of[old as usize];
        self.run_of[new as usize] = id;
        self.links
            .replace(&mut self.runs[id as usize].blocks, old, new);
    }

    /// Moves a block to a run of its own in the evict-first queue.
    pub fn demote(&mut self, block: BlockId) {
        if self.queue_of(block) != Queue::EvictFirst {
            self.remove(block);
            let run = self.start_run(Queue::EvictFirst);
            self.push(run, block);
        }
    }

    /// Notes that the disk has a block. Prefixes are written from the head, so a run's tail speaks
    /// for the run.
    pub fn set_on_disk(&mut self, block: BlockId) {
        let id = self.run_of[block as usize];
        if self.tail(id) == Some(block) {
            self.change(id, |run| {
                if let Queue::Scored { is_on_disk, .. }
                | Queue::ExtraCheckpoint { is_on_disk, .. } = &mut run.queue
                {
                    *is_on_disk = true;
                }
            });
        }
    }

    /// Sets aside the run whose tail is `block`, or puts it back in its queue.
    pub fn set_blocked(&mut self, block: BlockId, is_blocked: bool) {
        let id = self.run_of[block as usize];
        if self.runs[id as usize].is_blocked != is_blocked && self.tail(id) == Some(block) {
            self.change(id, |it| it.is_blocked = is_blocked);
        }
    }

    /// The blocked runs, from the oldest.
    pub fn blocked(&self) -> impl Iterator<Item = RunId> {
        self.blocked.iter().map(|&(_, id)| id)
    }

    pub fn blocked_tails(&self) -> impl Iterator<Item = BlockId> {
        self.blocked().filter_map(|id| self.tail(id))
    }

    /// The tail of the run that `choose` names. It is asked again only once the runs have changed.
    pub fn chosen_tail(&mut self, choose: impl FnOnce(&Self) -> Option<RunId>) -> Option<BlockId> {
        self.chosen = self.chosen.or_else(|| choose(self));
        self.tail(self.chosen?)
    }

    fn tail(&self, id: RunId) -> Option<BlockId> {
        self.runs[id as usize].blocks.oldest()
    }

    fn start_run(&mut self, queue: Queue) -> RunId {
        let run = Run {
            blocks: BlockList::EMPTY,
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
        self.reserves.count(self.runs[id as usize].queue, 1);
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
        self.chosen = None;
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
        self.chosen = None;
    }
}
