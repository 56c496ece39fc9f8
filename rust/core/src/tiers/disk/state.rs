//! The disk's interface: [`DiskState`] for the rest of the core, and [`Disk`] for an engine.

use super::fetches::Fetches;
use super::jobs::{DiskJob, DiskOperation, DiskOutcome, Jobs, Purpose};
use super::speed::Speed;
use super::writes::{DiskFill, Writes};
use crate::admission::{CostModel, Seconds};
use crate::config::Tier;
use crate::error::{Result, ensure};
use crate::ids::BlockId;
use crate::tiers::{Tiers, Transfer};

/// What the disk has done for this engine so far.
#[derive(Debug, Default, Clone, Copy)]
pub struct DiskStats {
    /// The tokens that requests have hit once they were read for them.
    pub num_hit_tokens: u64,
    /// The tokens that requests have computed although the disk had them.
    pub num_unread_tokens: u64,
}

pub struct DiskState {
    pub(super) fetches: Fetches,
    pub(super) writes: Writes,
    pub(super) jobs: Jobs,
    pub(super) speed: Speed,
    pub(super) stats: DiskStats,
    /// The blocks that the disk can hold.
    pub capacity: usize,
    /// One worker's bytes in a block.
    pub(super) block_bytes: f64,
    /// Whether a find or a read is overdue. No request then waits for the disk, and no job starts.
    pub(super) is_stalled: bool,
}

impl DiskState {
    pub fn new(capacity: usize, block_bytes: usize) -> Self {
        Self {
            fetches: Fetches::default(),
            writes: Writes::default(),
            jobs: Jobs::default(),
            speed: Speed::default(),
            stats: DiskStats::default(),
            capacity,
            block_bytes: block_bytes as f64,
            is_stalled: false,
        }
    }

    /// The time to read this many blocks to the host.
    pub fn time_to_read(&self, num_blocks: usize) -> Seconds {
        (self.speed).time_to_read(num_blocks as f64 * self.block_bytes, self.jobs.now)
    }

    /// The host blocks that reads hold a reference to.
    pub fn blocks(&self) -> impl Iterator<Item = BlockId> {
        let readings = self.jobs.under_way.values().map(|job| match &job.purpose {
            Purpose::Read(reading) => &reading.blocks[..],
            _ => &[],
        });
        readings.flatten().map(|&(_, block)| block)
    }
}

/// The operations on the disk, from [`Cache::disk`](crate::Cache::disk).
///
/// An engine calls [`want`](Self::want) for a request that arrives, and
/// [`must_wait`](Self::must_wait) when its turn comes. It starts the jobs of
/// [`take_finds`](Self::take_finds) at once, sends those of [`take_transfers`](Self::take_transfers)
/// with each step, and calls [`end`](Self::end) for each answer.
///
/// ```
/// # use kvtide_core::{Cache, DiskFill, DiskOutcome, Layout, LoadStatus, Tier, Wanted};
/// let mut cache = Cache::new(Layout::dense(10, 16)?.with_tier(Tier::Host, 10)?);
/// cache.enable_disk(100, 4096)?;
/// let (mut disk, chain) = (cache.disk().unwrap(), [[1; 32], [2; 32]]);
/// disk.want("a", &chain, Wanted { max_tokens: 32, length: 33, adapter: None })?;
///
/// // The disk has only the first of the request's two blocks.
/// let find = disk.take_finds(0.0).remove(0);
/// disk.end(find.number, &[DiskOutcome::Present, DiskOutcome::Missing], 0.0)?;
/// assert!(disk.must_wait("a"));
/// let read = disk.take_transfers(0.0, DiskFill::default()).1.remove(0);
/// disk.end(read.number, &[DiskOutcome::Present], 0.001)?;
/// assert!(!disk.must_wait("a"));
/// assert_eq!(cache.tiers().unwrap().load("a", &chain, (32, 33), None)?, LoadStatus::Loading);
/// # Ok::<(), kvtide_core::Error>(())
/// ```
pub struct Disk<'a> {
    pub(crate) state: &'a mut DiskState,
    pub(crate) tiers: Tiers<'a>,
    pub(crate) cost: &'a CostModel,
    /// Whether any request is running, so that steps take time.
    pub(crate) is_engine_busy: bool,
}

impl Disk<'_> {
    /// The host's transfers and the disk's jobs that start with the step being built. Call it in
    /// place of [`Tiers::take_transfers`]. Every worker does each job for its own part of a block.
    pub fn take_transfers(
        &mut self,
        now: Seconds,
        fill: DiskFill,
    ) -> (Vec<Transfer>, Vec<DiskJob>) {
        self.state.jobs.on_step(now);
        self.state.writes.fill = fill;
        self.check_for_stall();
        if self.is_stalled() {
            return (self.tiers.take_transfers(now), Vec::new());
        }
        // Writes go first, since the room for the others may come from copies that they wait for.
        let mut jobs = self.start_writes();
        let mut transfers = self.tiers.take_transfers(now);
        if !self.tiers.is_stalled() {
            jobs.extend(self.start_reads());
            transfers.extend(self.store_for_writes());
            jobs.extend(self.start_keeps());
        }
        (transfers, jobs)
    }

    /// Records a job's outcome for each of its keys, and for a read the time that the disk took.
    pub fn end(&mut self, number: u64, outcomes: &[DiskOutcome], seconds: Seconds) -> Result<()> {
        let job = self.state.jobs.under_way.get(&number);
        ensure!(
            job.is_some_and(|job| job.purpose.num_keys() == outcomes.len()),
            InvalidArgument,
            "no job numbered {number} with {} keys is under way",
            outcomes.len()
        );
        let job = self.state.jobs.under_way.remove(&number);
        match job.expect("it was just found").purpose {
            Purpose::Find(fetch, places) => self.end_find(number, fetch, places, outcomes),
            Purpose::Keep(blocks) => self.end_keep(blocks, outcomes),
            Purpose::Read(reading) => self.end_read(reading, outcomes, seconds),
            Purpose::Write(blocks) => self.end_write(blocks, outcomes),
        }
        if self.state.is_stalled {
            self.check_for_stall();
        }
        Ok(())
    }

    /// Whether the disk is out of use, since a job or one of the host's transfers is overdue.
    pub fn is_stalled(&self) -> bool {
        self.state.is_stalled || self.tiers.is_stalled()
    }

    /// Whether a job is under way or about to start, so that even an idle engine should step.
    pub fn has_work(&self) -> bool {
        !self.is_stalled() && (self.state.jobs.is_any_awaited() || self.is_write_due())
    }

    /// What the disk has done for this engine so far.
    pub fn stats(&self) -> DiskStats {
        self.state.stats
    }

    /// A host block as the workers number it.
    pub(super) fn on_host(&self, block: BlockId) -> BlockId {
        block - self.tiers.layout.tiers.of(Tier::Host).start
    }

    pub(super) fn host_capacity(&self) -> usize {
        self.tiers.layout.tiers.of(Tier::Host).len()
    }

    /// The host blocks that no transfer or job needs, so that they could be emptied.
    pub(super) fn room_on_host(&self) -> usize {
        let (jobs, blocks) = (&self.state.jobs, self.tiers.pool.blocks());
        let in_transfers = (self.tiers.state.blocks()).filter(|&block| !blocks.is_on_device(block));
        let in_jobs = jobs.num_keys(DiskOperation::Read) + jobs.num_keys(DiskOperation::Write);
        (self.host_capacity()).saturating_sub(in_transfers.count() + in_jobs)
    }

    fn check_for_stall(&mut self) {
        let mut awaited = [DiskOperation::Find, DiskOperation::Read].into_iter();
        self.state.is_stalled = awaited.any(|operation| self.state.jobs.is_any_overdue(operation));
    }
}
