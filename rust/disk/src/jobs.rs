//! The jobs that have not ended, and which threads are at their blocks.
//!
//! A job is cut into tasks, which the threads of its lane take in order. A thread leases a block
//! before it touches it. A job that is cancelled or late gives no more leases, and ends when the
//! last one is returned. The one lock here is never held during I/O.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};

/// What became of one key of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Outcome {
    /// There was a fault, or the job was late or cancelled.
    Failed,
    /// The blob was found, or read and checked, or written for all processes to find.
    Done,
    /// The folder does not have the blob.
    Missing,
    /// The blob was there already, so only its value was raised.
    Present,
    /// The folder is full of blobs that are worth as much or more.
    Declined,
    /// The write would exceed the write rate.
    Throttled,
}

/// A job whose blocks are the caller's again. One that was not read with `Done` holds garbage.
#[derive(Debug)]
pub struct Ended {
    /// The number that its call returned.
    pub job: u64,
    /// One for each key, in order.
    pub outcomes: Vec<Outcome>,
    /// The time from its call to its end.
    pub duration: Duration,
}

/// A queue with threads of its own, so that a lookup waits for no read, and a read for no write.
#[derive(Clone, Copy, PartialEq)]
pub enum Lane {
    Lookups,
    Reads,
    Writes,
    /// Values and records, for which no request waits.
    Upkeep,
}

pub enum Action {
    Lookup,
    RaiseValues,
    Read,
    Write,
    WriteRecord { name: String, contents: Vec<u8> },
}

/// What a job does. A list that its action has no use for is empty.
pub struct Work {
    pub action: Action,
    pub identity: Vec<u8>,
    pub keys: Vec<Vec<u8>>,
    pub blocks: Vec<usize>,
    pub values: Vec<f64>,
}

impl Work {
    fn lane(&self) -> Lane {
        match self.action {
            Action::Lookup => Lane::Lookups,
            Action::Read => Lane::Reads,
            Action::Write => Lane::Writes,
            Action::RaiseValues | Action::WriteRecord { .. } => Lane::Upkeep,
        }
    }

    fn num_outcomes(&self) -> usize {
        match self.action {
            Action::WriteRecord { .. } => 1,
            _ => self.keys.len(),
        }
    }
}

/// Some of a job's keys.
pub struct Task {
    pub job: u64,
    pub work: Arc<Work>,
    pub keys: Range<usize>,
}

struct Job {
    work: Arc<Work>,
    started: Instant,
    outcomes: Vec<Outcome>,
    keys_per_task: usize,
    num_taken: usize,
    num_finished: usize,
    num_leases: usize,
    is_cancelled: bool,
}

/// What the open jobs do with a block.
#[derive(Clone, Copy, PartialEq)]
enum Claim {
    Sources(u32),
    Destination,
}

const UNCLAIMED: Claim = Claim::Sources(0);

#[derive(Default)]
struct Queue {
    jobs: VecDeque<u64>,
    num_running: usize,
    /// Whether a job has been late since a task last finished.
    is_late: bool,
    busy_time: Duration,
    busy_since: Option<Instant>,
}

#[derive(Default)]
struct State {
    open: BTreeMap<u64, Job>,
    ended: Vec<Ended>,
    queues: [Queue; 4],
    claims: Vec<Claim>,
    num_started: u64,
    is_closed: bool,
}

#[derive(Default)]
pub struct Jobs {
    state: Mutex<State>,
    has_tasks: [Condvar; 4],
    has_progressed: Condvar,
}

impl Jobs {
    pub fn new(num_blocks: usize) -> Self {
        let jobs = Self::default();
        jobs.state().claims = vec![UNCLAIMED; num_blocks];
        jobs
    }

    pub fn start(&self, work: Work, keys_per_task: usize) -> Result<u64> {
        let mut state = self.state();
        state.claim(&work)?;
        let (number, lane) = (state.num_started, work.lane() as usize);
        state.num_started += 1;
        let num_tasks = work.num_outcomes().div_ceil(keys_per_task);
        let job = Job {
            outcomes: vec![Outcome::Failed; work.num_outcomes()],
            work: Arc::new(work),
            started: Instant::now(),
            keys_per_task,
            num_taken: 0,
            num_finished: 0,
            num_leases: 0,
            is_cancelled: false,
        };
        state.open.insert(number, job);
        if state.is_closed || num_tasks == 0 {
            state.cancel(number);
            return Ok(number);
        }
        state.queues[lane].jobs.push_back(number);
        drop(state);
        self.has_tasks[lane].notify_one();
        Ok(number)
    }

    pub fn cancel(&self, job: u64) {
        self.state().cancel(job);
        self.has_progressed.notify_all();
    }

    /// Cancels the jobs that are older than this. Returns whether there were any.
    pub fn cancel_late(&self, timeout: Duration) -> bool {
        let mut state = self.state();
        let late: Vec<_> = (state.open.iter())
            .take_while(|(_, job)| job.started.elapsed() > timeout)
            .filter(|(_, job)| !job.is_cancelled)
            .map(|(&number, job)| (number, job.work.lane()))
            .collect();
        for &(number, lane) in &late {
            let queue = &mut state.queues[lane as usize];
            queue.is_late = queue.num_running > 0;
            state.cancel(number);
        }
        !late.is_empty()
    }

    pub fn take_ended(&self) -> Vec<Ended> {
        mem::take(&mut self.state().ended)
    }

    pub fn is_stalled(&self) -> bool {
        self.state().queues.iter().any(|queue| queue.is_late)
    }

    /// The time during which any of a lane's threads had a task.
    pub fn busy_time(&self, lane: Lane) -> Duration {
        let queue = &self.state().queues[lane as usize];
        queue.busy_time
            + queue
                .busy_since
                .map_or(Duration::ZERO, |time| time.elapsed())
    }

    /// Returns whether every job has ended in time.
    pub fn wait(&self, timeout: Duration) -> bool {
        let is_busy = |state: &mut State| !state.open.is_empty();
        let waited = self
            .has_progressed
            .wait_timeout_while(self.state(), timeout, is_busy);
        !waited.unwrap().1.timed_out()
    }

    /// Cancels every job, now and from now on, and waits for the threads to finish their tasks.
    /// Returns whether none of them has a lease.
    pub fn close(&self, timeout: Duration) -> bool {
        let mut state = self.state();
        state.is_closed = true;
        for job in state.open.keys().copied().collect::<Vec<_>>() {
            state.cancel(job);
        }
        self.has_tasks.iter().for_each(Condvar::notify_all);
        let is_busy = |state: &mut State| state.queues.iter().any(|queue| queue.num_running > 0);
        let waited = self
            .has_progressed
            .wait_timeout_while(state, timeout, is_busy);
        waited.unwrap().0.open.is_empty()
    }

    /// Waits for a lane's next task. There is none once the store is closed.
    pub fn take_task(&self, lane: Lane) -> Option<Task> {
        let has_tasks = &self.has_tasks[lane as usize];
        let is_idle =
            |state: &mut State| !state.is_closed && state.queues[lane as usize].jobs.is_empty();
        let state = &mut *has_tasks.wait_while(self.state(), is_idle).unwrap();
        let queue = &mut state.queues[lane as usize];
        let number = *queue.jobs.front()?;
        let job = state.open.get_mut(&number).expect("a queued job is open");
        let keys = job.num_taken..job.outcomes.len().min(job.num_taken + job.keys_per_task);
        job.num_taken = keys.end;
        if keys.end == job.outcomes.len() {
            queue.jobs.pop_front();
        }
        // Threads wake each other, which spares the caller's thread all but one system call.
        if !queue.jobs.is_empty() {
            has_tasks.notify_one();
        }
        queue.num_running += 1;
        queue.busy_since.get_or_insert_with(Instant::now);
        Some(Task {
            job: number,
            work: job.work.clone(),
            keys,
        })
    }

    pub fn finish(&self, task: Task, outcomes: &[Outcome]) {
        let mut state = self.state();
        let queue = &mut state.queues[task.work.lane() as usize];
        queue.is_late = false;
        queue.num_running -= 1;
        if let Some(since) = queue.busy_since.take_if(|_| queue.num_running == 0) {
            queue.busy_time += since.elapsed();
        }
        if let Some(job) = state.open.get_mut(&task.job) {
            job.num_finished += task.keys.len();
            job.outcomes[task.keys].copy_from_slice(outcomes);
            state.end_if_over(task.job);
        }
        self.has_progressed.notify_all();
    }

    /// Leases the block of one of a task's keys, unless its job is cancelled.
    pub fn lease(&self, task: &Task, key: usize) -> Option<Lease<'_>> {
        let mut state = self.state();
        let job = state
            .open
            .get_mut(&task.job)
            .filter(|job| !job.is_cancelled)?;
        job.num_leases += 1;
        Some(Lease {
            jobs: self,
            job: task.job,
            block: task.work.blocks[key],
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl State {
    /// Claims all of a job's blocks or none. Writes can share a block, and a read shares none.
    fn claim(&mut self, work: &Work) -> Result<()> {
        for (num_claimed, &block) in work.blocks.iter().enumerate() {
            let problem = match (self.claims.get(block).copied(), work.lane()) {
                (Some(UNCLAIMED), Lane::Reads) => {
                    self.claims[block] = Claim::Destination;
                    continue;
                }
                (Some(Claim::Sources(count)), Lane::Writes) => {
                    self.claims[block] = Claim::Sources(count + 1);
                    continue;
                }
                (Some(_), _) => "belongs to a job that has not ended",
                (None, _) => "is outside the memory",
            };
            self.unclaim(&work.blocks[..num_claimed]);
            return Err(Error::InvalidArgument(format!("block {block} {problem}")));
        }
        Ok(())
    }

    fn unclaim(&mut self, blocks: &[usize]) {
        for &block in blocks {
            self.claims[block] = match self.claims[block] {
                Claim::Sources(count) => Claim::Sources(count - 1),
                Claim::Destination => UNCLAIMED,
            };
        }
    }

    fn cancel(&mut self, number: u64) {
        if let Some(job) = self.open.get_mut(&number) {
            job.is_cancelled = true;
            self.queues[job.work.lane() as usize]
                .jobs
                .retain(|&queued| queued != number);
            self.end_if_over(number);
        }
    }

    fn end_if_over(&mut self, number: u64) {
        let job = &self.open[&number];
        if job.num_leases == 0 && (job.is_cancelled || job.num_finished == job.outcomes.len()) {
            let job = self.open.remove(&number).expect("it was just found");
            self.unclaim(&job.work.blocks);
            let duration = job.started.elapsed();
            self.ended.push(Ended {
                job: number,
                outcomes: job.outcomes,
                duration,
            });
        }
    }
}

/// A thread's right to touch one block. The block's job cannot end before it is dropped.
pub struct Lease<'a> {
    jobs: &'a Jobs,
    job: u64,
    block: usize,
}

impl Lease<'_> {
    pub fn block(&self) -> usize {
        self.block
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let mut state = self.jobs.state();
        let job = state.open.get_mut(&self.job).expect("a leased job is open");
        job.num_leases -= 1;
        if job.is_cancelled {
            state.end_if_over(self.job);
            self.jobs.has_progressed.notify_all();
        }
    }
}
