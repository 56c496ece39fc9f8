//! The cache's parts, and the operations on it as a whole.

use hashbrown::HashSet;

use crate::admission::{Admission, AdmissionSettings, AdmissionState, CostModel};
use crate::blocks::Usage;
use crate::config::Layout;
use crate::dedup::{Dedup, DedupState, RowPatch};
use crate::elastic::{Elastic, ElasticState};
use crate::error::{Error, Result, ensure};
use crate::eviction::Eviction;
use crate::history::{History, LRU_SCALES, LruEstimates, Misses};
use crate::ids::{BlockId, Weights};
use crate::index::Event;
use crate::pins::Pins;
use crate::pool::Pool;
use crate::requests::{Conversations, Table, Tables};
use crate::steps::{StepCounter, StepId};
use crate::tiers::{Disk, DiskState, TierState, Tiers};
use crate::worker_ops::{Offers, PendingOps};

/// A paged KV cache with prefix sharing.
///
/// ```
/// use kvtide_core::{Algorithm, AllocRequest, BlockHasher, Cache, Layout};
///
/// let mut cache = Cache::new(Layout::dense(100, 4)?);
/// let hasher = BlockHasher::new(Algorithm::Sha256, 4, 0)?;
/// let hash = |tokens: &[i32]| hasher.hash(hasher.default_root(), tokens);
///
/// // The first request computes its ten tokens, and publishes its two full blocks.
/// let first = hash(&[1, 2, 3, 4, 5, 6, 7, 8, 9, 10]);
/// cache.allocate("first", &AllocRequest::tokens(0, 10), &first)?;
/// cache.publish("first", 10, &first)?;
/// cache.free("first")?;
///
/// // The second shares six tokens with it, so it hits one block and needs one more.
/// let second = hash(&[1, 2, 3, 4, 5, 6, 0, 0]);
/// let hit = cache.lookup(&second, 7, 8)?;
/// assert_eq!((hit.num_tokens, hit.blocks), (4, vec![vec![1]]));
/// cache.allocate("second", &AllocRequest::tokens(hit.num_tokens, 8), &second)?;
/// assert_eq!(cache.blocks("second")?, [[1, 3]]);
/// # Ok::<(), kvtide_core::Error>(())
/// ```
pub struct Cache {
    pub(super) layout: Layout,
    pub(super) pool: Pool,
    pub(super) tables: Tables,
    pub(super) history: Option<History>,
    pub(super) lru_estimates: Option<LruEstimates>,
    pub(super) admission: Option<AdmissionState>,
    pub(super) conversations: Conversations,
    pub(super) steps: StepCounter,
    pub(super) step: StepInProgress,
    pub(super) pending: PendingOps,
    pub(super) offers: Offers,
    pub(super) dedup: DedupState,
    pub(super) pins: Pins,
    pub(super) elastic: ElasticState,
    pub(super) tiers: TierState,
    pub(super) disk: Option<Box<DiskState>>,
}

/// What the cache knows of the step being built.
#[derive(Default)]
pub struct StepInProgress {
    /// The blocks that the step has published, and that a hit would read before they are written.
    pub unwritten: HashSet<BlockId>,
    /// The tokens that the step has given to prefills. They are counted only if there are states.
    pub num_prefill_tokens: usize,
    /// The most blocks that any refused request has asked for.
    pub shortfall: usize,
    /// Whether any request was refused blocks in the step before.
    pub was_short: bool,
    /// Whether a waiting request was refused in this step.
    pub has_refused_waiter: bool,
    /// The most ready blocks that any request has waited for.
    pub num_awaited: usize,
    /// Whether the latest refusal will end by itself, once transfers have.
    pub awaits_copies: bool,
    /// The blocks that are still to move out of draining extents.
    pub num_unmoved: usize,
}

impl StepInProgress {
    #[cold]
    pub fn note_refusal(&mut self, is_running: bool, error: &Error) {
        self.has_refused_waiter |= !is_running;
        self.awaits_copies = matches!(error, Error::AwaitsCopies { .. });
        match *error {
            Error::OutOfBlocks { needed, .. } => self.shortfall = self.shortfall.max(needed),
            Error::AwaitsCopies { needed } => self.num_awaited = self.num_awaited.max(needed),
            _ => {}
        }
    }
}

impl Cache {
    /// An empty cache that evicts by LRU, and has no history.
    pub fn new(layout: Layout) -> Self {
        Self::from_parts(Eviction::Lru, None, layout)
    }

    /// An empty cache that remembers past requests, and so can tell why a request missed.
    pub fn with_history(layout: Layout, eviction: Eviction) -> Self {
        if layout.cached_groups().next().is_none() {
            return Self::new(layout);
        }
        Self::from_parts(eviction, Some(History::new(&layout)), layout)
    }

    fn from_parts(eviction: Eviction, history: Option<History>, layout: Layout) -> Self {
        Self {
            pool: Pool::new(&layout, eviction),
            tables: Tables::new(layout.groups.len()),
            history,
            lru_estimates: None,
            admission: None,
            conversations: Conversations::default(),
            steps: StepCounter::default(),
            step: StepInProgress::default(),
            pending: PendingOps::default(),
            offers: Offers::default(),
            dedup: DedupState::default(),
            pins: Pins::default(),
            elastic: ElasticState::default(),
            tiers: TierState::default(),
            disk: None,
            layout,
        }
    }

    /// The cache's shape.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// How many blocks are in each state.
    #[inline]
    pub fn usage(&self) -> Usage {
        self.pool.blocks().usage()
    }

    /// How many cached blocks have been evicted to make room.
    pub fn num_evicted(&self) -> u64 {
        self.pool.num_evicted
    }

    /// How many cached blocks allocations have taken from the device. A tier may still have them.
    pub fn num_displaced(&self) -> u64 {
        self.pool.num_displaced
    }

    /// How many duplicates have been freed in favour of a canonical block.
    pub fn num_merged(&self) -> u64 {
        self.dedup.num_merged()
    }

    /// What requests have missed at their start. Without a history, nothing is counted.
    pub fn misses(&self) -> Misses {
        (self.history.as_ref().map(|history| history.misses)).unwrap_or_default()
    }

    /// Starts to estimate what LRU would hit. Without a history, it counts nothing.
    pub fn enable_lru_estimates(&mut self) {
        (self.lru_estimates).get_or_insert_with(|| LruEstimates::new(&self.layout));
    }

    /// The prompt tokens that LRU would have hit so far, with each of [`LRU_SCALES`] times the
    /// device's pool.
    pub fn lru_hit_tokens(&self) -> [u64; LRU_SCALES.len()] {
        (self.lru_estimates.as_ref().map(LruEstimates::hit_tokens)).unwrap_or_default()
    }

    /// The most blocks that a request was refused in the latest step.
    pub fn shortfall(&self) -> usize {
        self.step.shortfall
    }

    /// Starts to build a step. The one before has been dispatched, so its states can be hit.
    pub fn begin_step(&mut self) -> StepId {
        self.step.unwritten.clear();
        self.step.was_short = self.step.shortfall > 0;
        (self.step.num_prefill_tokens, self.step.shortfall) = (0, 0);
        (self.step.num_awaited, self.step.num_unmoved) = (0, 0);
        self.step.has_refused_waiter = false;
        let step = self.steps.next_step();
        if self.elastic.is_draining() {
            self.tiers.loads.release_draining(&mut self.pool);
            self.step.num_unmoved = self.elastic().move_out();
        }
        step
    }

    /// Whether the latest request to be refused should wait for transfers, and preempt no other.
    pub fn awaits_copies(&self) -> bool {
        self.step.awaits_copies
    }

    /// The patches that the step being built carries, each with its request: for the blocks that
    /// have moved, and for [duplicates](Dedup::remap_in_step). `continued` says which requests the
    /// worker has rows for, and is about to run.
    pub fn take_patches(&mut self, continued: impl Fn(&str) -> bool) -> Vec<(String, RowPatch)> {
        let mut patches = self.elastic().take_patches(&continued);
        // The worker makes a step's writes in parallel, so no column may get two.
        let moved: HashSet<_> = patches.iter().map(|(name, _)| name.as_str()).collect();
        let can_merge = |name: &str| continued(name) && !moved.contains(name);
        let merged = self.dedup().remap_in_step(can_merge);
        drop(moved);
        patches.extend(merged);
        patches
    }

    /// The step being built, if a duplicate or an extent needs it to be [acknowledged](Cache::ack).
    pub fn step_to_ack(&self) -> Option<StepId> {
        let is_awaited = self.dedup.awaits_ack() || self.elastic.awaits_ack(&self.steps);
        is_awaited.then_some(self.steps.current())
    }

    /// Records that the workers have run a step with its remaps, and so every step before it.
    pub fn ack(&mut self, step: StepId) {
        self.steps.ack(step);
        self.dedup.on_ack(step, &mut self.pool);
    }

    /// Lets the cache order the scheduler's queue.
    pub fn enable_admission(&mut self, settings: AdmissionSettings) {
        self.admission = Some(AdmissionState::new(settings));
    }

    /// The operations on the scheduler's queue, if admission is enabled.
    pub fn admission(&mut self) -> Option<Admission<'_>> {
        Some(Admission {
            state: self.admission.as_mut()?,
            layout: &self.layout,
            pool: &self.pool,
            tables: &self.tables,
            tiers: &self.tiers,
            disk: self.disk.as_deref(),
            shortfall: &mut self.step.shortfall,
        })
    }

    /// The operations on duplicate blocks.
    pub fn dedup(&mut self) -> Dedup<'_> {
        Dedup {
            state: &mut self.dedup,
            pins: &self.pins,
            pool: &mut self.pool,
            tables: &mut self.tables,
            steps: &mut self.steps,
        }
    }

    /// The operations on an elastic pool's extents.
    pub fn elastic(&mut self) -> Elastic<'_> {
        Elastic {
            state: &mut self.elastic,
            layout: &self.layout,
            pool: &mut self.pool,
            tables: &mut self.tables,
            tiers: &self.tiers,
            pins: &self.pins,
            steps: &self.steps,
        }
    }

    /// The operations on the tiers, if the layout has any.
    pub fn tiers(&mut self) -> Option<Tiers<'_>> {
        self.layout.has_tiers().then_some(Tiers {
            state: &mut self.tiers,
            layout: &self.layout,
            pool: &mut self.pool,
            step: &mut self.step,
        })
    }

    /// Puts a disk behind the host, which holds `num_blocks` blocks of `block_bytes` a worker.
    pub fn enable_disk(&mut self, num_blocks: usize, block_bytes: usize) -> Result<()> {
        ensure!(
            self.layout.has_tiers() && self.disk.is_none(),
            InvalidArgument,
            "a cache can have one disk, and only behind a host tier"
        );
        self.disk = Some(Box::new(DiskState::new(num_blocks, block_bytes)));
        Ok(())
    }

    /// The operations on the disk, if it is enabled. Only admission learns what a prefill costs.
    pub fn disk(&mut self) -> Option<Disk<'_>> {
        static PRIOR_COST: CostModel = CostModel::new();
        Some(Disk {
            state: self.disk.as_mut()?,
            tiers: Tiers {
                state: &mut self.tiers,
                layout: &self.layout,
                pool: &mut self.pool,
                step: &mut self.step,
            },
            cost: (self.admission.as_ref()).map_or(&PRIOR_COST, |admission| &admission.cost),
            is_engine_busy: self.tables.num_named() > 0,
        })
    }

    /// Starts to record KV events.
    pub fn record_events(&mut self) {
        self.pool.events().start();
    }

    /// The events since the last call. They name no request, so take them after each publish.
    pub fn take_events(&mut self) -> Vec<Event> {
        self.pool.events().take()
    }

    /// Hides these blocks from lookups. A request that uses one keeps it.
    pub fn evict(&mut self, ids: &[usize]) -> Result<()> {
        let blocks = ids.iter().map(|&id| self.pool.blocks().checked_id(id));
        for block in blocks.collect::<Result<Vec<_>>>()? {
            self.pool.unpublish(block);
        }
        self.tables.note_eviction_by_id();
        Ok(())
    }

    /// Forgets every cached prefix, wherever it lies. No block may be in use, other than by the
    /// tiers or the steps that they defer frees for. Those keep their blocks, which nothing finds.
    pub fn reset(&mut self) -> Result<()> {
        self.require_no_users()?;
        self.invalidate(Weights::Model);
        self.tiers().iter_mut().for_each(Tiers::empty_device);
        Ok(())
    }

    /// Empties the device, and keeps what the tiers have. [Flush](Tiers::flush) the device first.
    pub fn reset_device(&mut self) -> Result<()> {
        if !self.layout.has_tiers() {
            return self.reset();
        }
        self.require_no_users()?;
        self.tiers().iter_mut().for_each(Tiers::empty_device);
        (self.lru_estimates.iter_mut()).for_each(LruEstimates::on_reset);
        Ok(())
    }

    fn require_no_users(&self) -> Result<()> {
        let requests = self.tables.named().flat_map(|it| self.tables[it].blocks());
        let has_users = requests.chain(self.pins.blocks()).next().is_some();
        match self.usage().in_use {
            0 => Ok(()),
            _ if self.layout.has_tiers() && !has_users => Ok(()),
            in_use => Err(Error::BlocksInUse(in_use)),
        }
    }

    /// Checks that the tables, the blocks, the tree and the policy all agree. Takes linear time.
    pub fn check_integrity(&self) -> Result<()> {
        let block_refs = (self.tables.iter().flat_map(Table::blocks))
            .chain(self.dedup.blocks())
            .chain(self.pending.blocks())
            .chain(self.pins.blocks())
            .chain(self.tiers.blocks())
            .chain(self.disk.iter().flat_map(|disk| disk.blocks()));
        let node_refs = self.tables.iter().map(|table| table.last_node);
        self.pool.check_integrity(block_refs, node_refs)?;
        self.elastic.check_integrity(self.pool.blocks())
    }
}
