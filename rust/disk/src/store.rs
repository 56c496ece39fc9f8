//! The calls of one process. Only those that take a timeout wait, and none does I/O itself.

use std::any::Any;
use std::num::NonZeroU64;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{mem, thread};

use crate::error::{Error, Result};
use crate::faults::Faults;
use crate::files::Files;
use crate::folder::normalize;
use crate::format::{MAX_RECORD_BYTES, MIB, MIN_SIZE, Name};
use crate::index::Usage;
use crate::jobs::{Action, Ended, Jobs, Lane, Work};
use crate::memory::Memory;
use crate::timeout::within;
use crate::worker::{Shared, Worker};

const OPEN_TIMEOUT: Duration = Duration::from_secs(4);
const DROP_TIMEOUT: Duration = Duration::from_secs(1);
const NUM_READERS: usize = 8;
const NUM_WRITERS: usize = 8;
/// A task visits the index once or twice, so it has enough blocks to make that cheap. It has few
/// enough keys that others soon get the folder's lock.
const BYTES_PER_TASK: u64 = 8 * MIB;
const MAX_BLOCKS_PER_TASK: u64 = 64;
const KEYS_PER_LOOKUP: usize = 256;

/// How a process uses a folder.
pub struct Options {
    /// What the folder's files may take together. It replaces any size that the folder had.
    pub size: u64,
    /// The bytes a second, written by all processes together, past which this one writes no blocks.
    pub write_rate: Option<NonZeroU64>,
    /// The age at which a job is cancelled.
    pub timeout: Duration,
}

/// The figures of a folder, and of one process's use of it.
#[derive(Debug)]
pub struct Stats {
    /// The folder as this process's last job left it.
    pub usage: Usage,
    /// The bytes that were read and matched their checksums.
    pub read_bytes: u64,
    /// The time during which any block was being read.
    pub read_time: Duration,
    /// The bytes that were written.
    pub written_bytes: u64,
    /// The blobs that this process's writes have evicted.
    pub num_evicted: u64,
    /// The faults, whether or not they were logged.
    pub num_faults: u64,
    /// Whether a job has timed out, and its threads have finished nothing since.
    pub is_stalled: bool,
}

/// A process's use of a folder.
///
/// A call that returns a number starts a job, which [`Self::poll`] reports exactly once. Until then
/// the job's blocks are the store's.
pub struct Store {
    shared: Arc<Shared>,
    options: Options,
    memory_owner: Option<Box<dyn Any + Send + Sync>>,
}

impl Store {
    /// Opens or creates a folder. It fails for a wrong path or option, but not for a failing disk,
    /// which every job tries again.
    pub fn open(path: &Path, options: Options, memory: Memory) -> Result<Self> {
        if !(MIN_SIZE..=i64::MAX as u64).contains(&options.size) {
            return Err(Error::InvalidArgument(format!(
                "a disk tier cannot have {} bytes: it needs at least 4 MiB, and less than 8 EiB",
                options.size
            )));
        }
        let path = normalize(path)?;
        let has_memory = memory.blocks.num_blocks > 0;
        let shared = Arc::new(Shared {
            jobs: Jobs::new(memory.blocks.num_blocks),
            faults: Faults::new(path.clone()),
            blocks: memory.blocks,
            write_rate: options.write_rate,
            files: Mutex::new(Files::new(path, options.size)),
            write_turn: Mutex::default(),
            usage: Mutex::new(Usage {
                size: options.size,
                ..Usage::default()
            }),
            read_bytes: 0.into(),
            written_bytes: 0.into(),
            num_evicted: 0.into(),
        });
        let store = Self {
            shared: shared.clone(),
            options,
            memory_owner: memory.owner,
        };
        match within(OPEN_TIMEOUT, move || shared.visit(|_, _| Ok(()))) {
            Ok(()) => {}
            Err(refusal @ Error::Refused(_)) => return Err(refusal),
            Err(fault) => store.shared.faults.report(&fault),
        }
        store.spawn(Lane::Lookups, 1)?;
        // One thread writes the records, so that the last one written is the one that stays.
        store.spawn(Lane::Upkeep, 1)?;
        if has_memory {
            store.spawn(Lane::Reads, NUM_READERS)?;
            store.spawn(Lane::Writes, NUM_WRITERS)?;
        }
        Ok(store)
    }

    /// No thread is ever joined, since one can hang.
    fn spawn(&self, lane: Lane, num_threads: usize) -> Result<()> {
        for _ in 0..num_threads {
            let worker = Worker::new(self.shared.clone());
            let thread = thread::Builder::new().name("kvtide-disk".into());
            thread.spawn(move || worker.run(lane))?;
        }
        Ok(())
    }

    /// Finds out which keys the folder has.
    pub fn lookup(&self, identity: &[u8], keys: Vec<Vec<u8>>) -> Result<u64> {
        self.shared
            .jobs
            .start(work(Action::Lookup, identity, keys), KEYS_PER_LOOKUP)
    }

    /// Looks keys up, and raises the value of each to at least the given one.
    pub fn raise_values(
        &self,
        identity: &[u8],
        keys: Vec<Vec<u8>>,
        values: Vec<f64>,
    ) -> Result<u64> {
        check_values(&keys, &values)?;
        let work = Work {
            values,
            ..work(Action::RaiseValues, identity, keys)
        };
        self.shared.jobs.start(work, KEYS_PER_LOOKUP)
    }

    /// Reads each key's blob into a block, and checks it there.
    pub fn read(&self, identity: &[u8], keys: Vec<Vec<u8>>, blocks: Vec<usize>) -> Result<u64> {
        check_count(&keys, blocks.len(), "blocks")?;
        let work = Work {
            blocks,
            ..work(Action::Read, identity, keys)
        };
        self.shared.jobs.start(work, self.blocks_per_task())
    }

    /// Writes each block under a key, or raises the value of a key that is there.
    ///
    /// The lowest value is evicted first, and a value never falls. So if the values fall along a
    /// prefix, and every call has the prefix from its start, its tail goes before its head. Once a block
    /// is declined or throttled, so are the job's later ones.
    pub fn write(
        &self,
        identity: &[u8],
        keys: Vec<Vec<u8>>,
        blocks: Vec<usize>,
        values: Vec<f64>,
    ) -> Result<u64> {
        check_count(&keys, blocks.len(), "blocks")?;
        check_values(&keys, &values)?;
        let work = Work {
            blocks,
            values,
            ..work(Action::Write, identity, keys)
        };
        self.shared.jobs.start(work, self.blocks_per_task())
    }

    /// Replaces a record, whole or not at all. One of more than 16 MiB, or a sixteenth of the
    /// folder's size, is refused.
    pub fn write_record(&self, name: String, contents: Vec<u8>) -> Result<u64> {
        let limit = MAX_RECORD_BYTES.min(self.options.size / 16);
        if contents.len() as u64 > limit {
            return Err(Error::InvalidArgument(format!(
                "a record of this disk tier can have {limit} bytes, and {name:?} has {}",
                contents.len()
            )));
        }
        let action = Action::WriteRecord { name, contents };
        self.shared.jobs.start(work(action, &[], Vec::new()), 1)
    }

    /// Returns a record, unless it is missing, damaged or late.
    pub fn read_record(&self, name: &str, timeout: Duration) -> Option<Vec<u8>> {
        let (mut worker, name) = (Worker::new(self.shared.clone()), Name::of_record(name));
        let record = within(timeout, move || worker.read_record(&name));
        record
            .map_err(|fault| self.shared.faults.report(&fault))
            .ok()?
    }

    /// Gives up the rest of a job. It ends at once, or when the I/O on its blocks has returned.
    pub fn cancel(&self, job: u64) {
        self.shared.jobs.cancel(job);
    }

    /// Cancels the jobs that are late, and returns those that have ended since the last call.
    pub fn poll(&self) -> Vec<Ended> {
        if self.shared.jobs.cancel_late(self.options.timeout) {
            self.shared
                .faults
                .report(&Error::TimedOut(self.options.timeout));
        }
        self.shared.jobs.take_ended()
    }

    /// Returns the lines to log since the last call.
    pub fn take_faults(&self) -> Vec<String> {
        self.shared.faults.take_lines()
    }

    /// Returns the figures that are at hand.
    pub fn stats(&self) -> Stats {
        let shared = &self.shared;
        Stats {
            usage: *shared.usage.lock().unwrap(),
            read_bytes: shared.read_bytes.load(Relaxed),
            read_time: shared.jobs.busy_time(Lane::Reads),
            written_bytes: shared.written_bytes.load(Relaxed),
            num_evicted: shared.num_evicted.load(Relaxed),
            num_faults: shared.faults.count(),
            is_stalled: shared.jobs.is_stalled(),
        }
    }

    /// Returns whether every job has ended in time.
    pub fn wait(&self, timeout: Duration) -> bool {
        self.shared.jobs.wait(timeout)
    }

    /// Cancels every job, and all later ones. Returns whether the I/O on the memory ended in time.
    pub fn close(&self, timeout: Duration) -> bool {
        self.shared.jobs.close(timeout)
    }

    fn blocks_per_task(&self) -> usize {
        let block_bytes = self.shared.blocks.block_bytes().max(1);
        (BYTES_PER_TASK / block_bytes).clamp(1, MAX_BLOCKS_PER_TASK) as usize
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if !self.close(DROP_TIMEOUT) {
            // A hung read may still land, so its memory must never be given to anything else.
            mem::forget(self.memory_owner.take());
        }
    }
}

fn work(action: Action, identity: &[u8], keys: Vec<Vec<u8>>) -> Work {
    Work {
        action,
        identity: identity.into(),
        keys,
        blocks: Vec::new(),
        values: Vec::new(),
    }
}

fn check_count(keys: &[Vec<u8>], count: usize, what: &str) -> Result<()> {
    if count != keys.len() {
        return Err(Error::InvalidArgument(format!(
            "{} keys have {count} {what}",
            keys.len()
        )));
    }
    Ok(())
}

fn check_values(keys: &[Vec<u8>], values: &[f64]) -> Result<()> {
    if let Some(value) = values.iter().find(|value| !value.is_finite()) {
        return Err(Error::InvalidArgument(format!(
            "a value must be finite, not {value}"
        )));
    }
    check_count(keys, values.len(), "values")
}
