//! What the core asks of the disk, and the jobs that have not been answered.

use std::collections::BTreeMap;

use super::fetches::Place;
use super::reads::Reading;
use super::writes::Offered;
use crate::admission::Seconds;
use crate::chain::BlockHash;
use crate::ids::{AdapterId, BlockId, GroupId};

/// The workers answer only with a step, so a job is not overdue before this many have passed.
const STEPS_FOR_AN_ANSWER: u64 = 4;
/// How much the time of a quick step is taken to have risen, with each slower one.
const STEP_TIME_RISE: Seconds = 0.001;

/// What the disk finds a block by, among those of one model or adapter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct DiskKey {
    /// The hash of the prefix that ends in the block.
    pub hash: BlockHash,
    /// The block's group.
    pub group: GroupId,
}

/// What a job does with each of its keys.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DiskOperation {
    /// Says whether the disk has it.
    Find,
    /// Says that too, and raises its value.
    Keep,
    /// Copies it to a host block, and checks it.
    Read,
    /// Copies it from a host block, unless the disk has it.
    Write,
}

/// Some work for the disk. [`Disk::end`](crate::Disk::end) answers it.
#[derive(Debug, Clone, PartialEq)]
pub struct DiskJob {
    /// The job's number. Later jobs have higher numbers.
    pub number: u64,
    /// What it does.
    pub operation: DiskOperation,
    /// The request that a find or a read is for.
    pub request: Option<String>,
    /// The adapter that its blocks were computed with.
    pub adapter: Option<AdapterId>,
    /// Its blocks, from the start of their prefix.
    pub keys: Vec<DiskKey>,
    /// For a read or a write, each key's host block, counted from the host's first.
    pub host_blocks: Vec<BlockId>,
    /// For a keep or a write, each key's value. The disk evicts the lowest first.
    pub values: Vec<f64>,
}

/// How a job has ended for one key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DiskOutcome {
    /// The disk has the block, for every worker. After a read, so has the host.
    Present,
    /// The disk lacks the block for some worker.
    Missing,
    /// The disk has given no answer that can be trusted.
    Failed,
}

/// What a job's answer is needed for.
pub enum Purpose {
    /// A request's number among the fetches, and the places that it has asked for.
    Find(u64, Vec<Place>),
    Keep(Vec<Offered>),
    Read(Reading),
    /// The blocks, each with the host block whose contents are pinned for it.
    Write(Vec<(Offered, BlockId)>),
}

pub struct UnderWay {
    pub purpose: Purpose,
    due_time: Seconds,
    due_step: u64,
}

#[derive(Default)]
pub struct Jobs {
    pub under_way: BTreeMap<u64, UnderWay>,
    /// The latest time that the engine has given.
    pub now: Seconds,
    /// The time of the quickest of the last few steps.
    pub step_time: Seconds,
    stepped_at: Seconds,
    num_steps: u64,
    last_number: u64,
}

impl Purpose {
    pub fn num_keys(&self) -> usize {
        match self {
            Self::Find(_, places) => places.len(),
            Self::Keep(blocks) => blocks.len(),
            Self::Read(reading) => reading.blocks.len(),
            Self::Write(blocks) => blocks.len(),
        }
    }

    fn operation(&self) -> DiskOperation {
        match self {
            Self::Find(..) => DiskOperation::Find,
            Self::Keep(_) => DiskOperation::Keep,
            Self::Read(_) => DiskOperation::Read,
            Self::Write(_) => DiskOperation::Write,
        }
    }
}

impl Jobs {
    pub fn on_step(&mut self, now: Seconds) {
        let elapsed = (now - self.stepped_at).max(0.0);
        self.step_time = elapsed.min(self.step_time + STEP_TIME_RISE);
        (self.now, self.stepped_at) = (now, now);
        self.num_steps += 1;
    }

    /// Starts a job, whose other fields the caller fills in.
    pub fn start(&mut self, purpose: Purpose, due_time: Seconds, keys: Vec<DiskKey>) -> DiskJob {
        let (operation, due_step) = (purpose.operation(), self.num_steps + STEPS_FOR_AN_ANSWER);
        let under_way = UnderWay {
            purpose,
            due_time,
            due_step,
        };
        self.last_number += 1;
        self.under_way.insert(self.last_number, under_way);
        DiskJob {
            number: self.last_number,
            operation,
            request: None,
            adapter: None,
            keys,
            host_blocks: Vec::new(),
            values: Vec::new(),
        }
    }

    /// The time by which the jobs of one kind should all have ended.
    pub fn due_time(&self, operation: DiskOperation) -> Seconds {
        let due_times = self.of(operation).map(|job| job.due_time);
        due_times.fold(Seconds::MIN, f64::max)
    }

    pub fn num_keys(&self, operation: DiskOperation) -> usize {
        self.of(operation).map(|job| job.purpose.num_keys()).sum()
    }

    pub fn is_any_overdue(&self, operation: DiskOperation) -> bool {
        self.of(operation).any(|job| self.is_overdue(job))
    }

    /// Whether an answer can be expected soon.
    pub fn is_any_awaited(&self) -> bool {
        self.under_way.values().any(|job| !self.is_overdue(job))
    }

    fn is_overdue(&self, job: &UnderWay) -> bool {
        job.due_time < self.now && job.due_step < self.num_steps
    }

    fn of(&self, operation: DiskOperation) -> impl Iterator<Item = &UnderWay> {
        (self.under_way.values()).filter(move |job| job.purpose.operation() == operation)
    }
}
