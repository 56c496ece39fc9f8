//! `kvtide.BlockPool`, the cache for engines other than vLLM, and the `Remap` that it hands out.

use std::collections::HashMap;
use std::time::Instant;

use kvtide_core::{
    AllocRequest, BlockHash, Cache, Chain, Ending, Eviction, Hint, Layout, Prompt, Step, StepId,
};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};

use crate::arguments::{BlockIds, Count, Hashes};
use crate::errors::{InvalidArgumentError, OrRaise};
use crate::headroom::{Headroom, require_blocks};
use crate::page_table::write_patches;

/// A pool of KV blocks with a prefix cache, for full-attention layers.
///
/// Block 0 is padding and is never handed out. A call that raises has changed nothing.
#[pyclass(module = "kvtide")]
pub struct BlockPool {
    cache: Cache,
    waiting: HashMap<String, Waiting>,
    /// The hashes of the latest lookup, which is how an adaptive pool learns a prompt that was not
    /// enqueued. A wrong guess can misinform only the policy and the miss counts.
    looked_up: Vec<BlockHash>,
    /// The time of the first TTL, from which all are counted. A pool with none reads no clock.
    epoch: Option<Instant>,
    headroom: Headroom,
}

/// The arguments of a request's `enqueue`, which are kept until it starts.
struct Waiting {
    num_tokens: usize,
    hashes: Vec<BlockHash>,
    is_preempted: bool,
}

#[pymethods]
impl BlockPool {
    #[new]
    #[pyo3(signature = (num_blocks, block_size, eviction = "lru"))]
    fn new(num_blocks: Count, block_size: Count, eviction: &str) -> PyResult<Self> {
        require_blocks(0)?;
        let eviction = eviction.parse().or_raise()?;
        let layout = Layout::dense(num_blocks.0, block_size.0).or_raise()?;
        let headroom = Headroom::new(num_blocks.0, block_size.0, eviction)?;
        Ok(Self {
            cache: match eviction {
                Eviction::Lru => Cache::new(layout),
                _ => Cache::with_history(layout, eviction),
            },
            waiting: HashMap::new(),
            looked_up: Vec::new(),
            epoch: None,
            headroom,
        })
    }

    /// Blocks in the pool, block 0 included.
    #[getter]
    fn num_blocks(&self) -> usize {
        self.cache.layout().num_blocks()
    }

    /// Tokens in one block.
    #[getter]
    fn block_size(&self) -> usize {
        self.cache.layout().groups()[0].block_size
    }

    /// Blocks that no request holds, cached or not.
    #[getter]
    fn num_free_blocks(&self) -> usize {
        self.cache.usage().free()
    }

    /// Those of the free blocks that a lookup can still find.
    #[getter]
    fn num_evictable_blocks(&self) -> usize {
        self.cache.usage().evictable
    }

    /// Duplicates that commits have released so far.
    #[getter]
    fn num_merged_blocks(&self) -> u64 {
        self.cache.num_merged()
    }

    /// The prompt tokens that have missed so far, by cause. An LRU pool does not record causes.
    #[getter]
    fn missed_tokens<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyDict>>> {
        require_blocks(0)?;
        let misses = self.cache.misses();
        let by_cause = [
            ("never_seen", misses.never_seen),
            ("evicted", misses.evicted),
            ("unaligned_tail", misses.unaligned_tail),
        ];
        let has_history = self.cache.heeds_requests();
        has_history.then(|| by_cause.into_py_dict(py)).transpose()
    }

    /// Say that a request of `num_tokens` waits, with the hashes of all its full blocks.
    ///
    /// An adaptive pool protects its hit, and learns from its prompt. For a request that is being
    /// preempted, call this before `free`.
    fn enqueue(&mut self, request_id: &str, num_tokens: Count, hashes: Hashes<'_>) -> PyResult<()> {
        let (num_tokens, num_hashes) = (num_tokens.0, hashes.num_hashes());
        self.require_memory(request_id, num_hashes)?;
        if num_hashes > num_tokens / self.block_size() {
            return Err(InvalidArgumentError::new_err(format!(
                "{num_tokens} tokens do not fill {num_hashes} blocks of {}",
                self.block_size()
            )));
        }
        let hashes = hashes.read(0..num_hashes).or_raise()?;
        (self.cache.enqueue(request_id, &hashes, num_tokens, 0)).or_raise()?;
        let was_preempted = (self.waiting.get(request_id)).is_some_and(|old| old.is_preempted);
        let waiting = Waiting {
            num_tokens,
            hashes,
            is_preempted: was_preempted || self.cache.contains(request_id),
        };
        if (self.waiting.insert(request_id.to_owned(), waiting)).is_none() {
            self.headroom.note_arrival();
        }
        self.headroom.note_table(num_hashes, self.cache.usage());
        Ok(())
    }

    /// The blocks of the longest cached prefix of `hashes`. Changes no block.
    fn lookup<'py>(
        &mut self,
        py: Python<'py>,
        hashes: Hashes<'_>,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let depth = hashes.num_hashes().min(self.num_blocks());
        require_blocks(depth)?;
        let hit = (self.cache.lookup(&hashes, usize::MAX, usize::MAX)).or_raise()?;
        if self.cache.heeds_requests() {
            self.looked_up.clear();
            (self.looked_up).extend((0..depth).map_while(|index| hashes.hash_at(index).ok()));
        }
        PyTuple::new(py, &hit.blocks[0])
    }

    /// Grow the request's table to hold `num_tokens` tokens in all, and return the new blocks.
    ///
    /// A request's first call may give `reuse_hashes`, those of a cached prefix. Its table then
    /// starts with that prefix's blocks, which are not among the new ones.
    #[pyo3(signature = (request_id, num_tokens, reuse_hashes = None))]
    fn allocate<'py>(
        &mut self,
        py: Python<'py>,
        request_id: &str,
        num_tokens: Count,
        reuse_hashes: Option<Hashes<'_>>,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let reused: &dyn Chain = match &reuse_hashes {
            Some(hashes) => hashes,
            None => &[] as &[BlockHash; 0],
        };
        let step = Step::prefill(0, num_tokens.0);
        let is_running = reused.num_hashes() == 0 && self.cache.contains(request_id);
        if is_running && self.cache.blocks_to_finish(request_id, &step) == 0 {
            return Ok(PyTuple::empty(py));
        }
        // A request for more than is free is refused before anything is built for it.
        let length = num_tokens.0.div_ceil(self.block_size());
        let num_new = length.min(self.num_free_blocks());
        let num_touched = num_new + reused.num_hashes().min(self.num_blocks());
        self.require_memory(request_id, num_touched + self.looked_up.len())?;
        if let Some(epoch) = self.epoch {
            self.cache.expire_ttl_pins(nanoseconds_since(epoch));
        }
        let new_blocks = if is_running {
            let granted = self.cache.advance(request_id, &step).or_raise()?;
            PyTuple::new(py, granted.iter().next().unwrap_or_default())
        } else {
            self.start(py, request_id, num_tokens.0, reused)
        }?;
        self.headroom.note_table(length, self.cache.usage());
        Ok(new_blocks)
    }

    /// The request's blocks, in token order.
    fn block_table<'py>(&self, py: Python<'py>, request_id: &str) -> PyResult<Bound<'py, PyTuple>> {
        require_blocks(self.cache.table_length(request_id))?;
        PyTuple::new(py, self.cache.blocks(request_id).or_raise()?[0])
    }

    /// Let lookups find the request's leading blocks, one for each of `hashes`.
    ///
    /// They must be written before another request reads them; if not, `withdraw` them.
    /// Returns a `Remap` if the pool already had a copy of any of the new ones.
    fn publish(
        pool: &Bound<'_, Self>,
        request_id: &str,
        hashes: Hashes<'_>,
    ) -> PyResult<Option<Remap>> {
        let mut this = pool.try_borrow_mut()?;
        let cache = this.cache_to_change(request_id)?;
        let now = cache.begin_step();
        cache.publish(request_id, usize::MAX, &hashes).or_raise()?;
        let has_duplicates = cache.dedup().has_new_duplicates(request_id).or_raise()?;
        Ok(has_duplicates.then(|| Remap {
            pool: pool.clone().unbind(),
            request_id: request_id.to_owned(),
            published: now,
            applied: None,
        }))
    }

    /// Unpublish what the request published past its first `num_written` tokens.
    fn withdraw(&mut self, request_id: &str, num_written: Count) -> PyResult<()> {
        let cache = self.cache_to_change(request_id)?;
        cache.withdraw(request_id, num_written.0).or_raise()
    }

    /// End a request, or its wait. What it published stays cached until the blocks are needed.
    ///
    /// The other arguments are hints for an adaptive pool.
    #[pyo3(signature = (
        request_id, *, priority = 0, ttl_s = None, release = false, prefix_tokens = None
    ))]
    fn free(
        &mut self,
        request_id: &str,
        priority: i64,
        ttl_s: Option<f64>,
        release: bool,
        prefix_tokens: Option<Count>,
    ) -> PyResult<()> {
        self.require_memory(request_id, 0)?;
        let hint = Hint {
            priority: priority.clamp(-i64::from(i16::MAX), i16::MAX.into()) as i16,
            ttl_deadline: ttl_s.map(|ttl| self.deadline(ttl)).transpose()?.flatten(),
            releases: release,
            num_tokens: prefix_tokens.map(|count| count.0),
        };
        let ending = Ending {
            hint,
            ..Ending::default()
        };
        match self.cache.defer_free(request_id, ending) {
            Ok(deferred) => self.cache.finish_free(deferred),
            Err(_) if self.waiting.remove(request_id).is_some() => self.cache.dequeue(request_id),
            Err(error) => return Err(error).or_raise(),
        }
        self.headroom.note_departure();
        Ok(())
    }

    /// Hide these blocks from lookups. Requests keep those that they hold.
    fn evict(pool: &Bound<'_, Self>, block_ids: BlockIds) -> PyResult<()> {
        // The pool is borrowed only now, since a generator of ids may itself have called the pool.
        let mut this = pool.try_borrow_mut()?;
        this.headroom.require_for_all(block_ids.0.len())?;
        this.cache.evict(&block_ids.0).or_raise()
    }

    /// Forget every cached prefix. No request may hold a block.
    fn reset(&mut self) -> PyResult<()> {
        self.headroom.require_for_all(0)?;
        self.cache.reset().or_raise()
    }

    /// Raise `IntegrityError` unless all the pool's records agree. Takes linear time.
    fn check_integrity(&self) -> PyResult<()> {
        self.headroom.require_for_all(self.num_blocks() / 4)?;
        self.cache.check_integrity().or_raise()
    }

    fn __contains__(&self, request_id: &str) -> bool {
        self.cache.contains(request_id)
    }

    fn __repr__(&self) -> String {
        let (held, cached) = (self.cache.usage().in_use, self.cache.usage().evictable);
        let (num_blocks, block_size) = (self.num_blocks(), self.block_size());
        format!("<BlockPool of {num_blocks} x {block_size} tokens: {held} held, {cached} cached>")
    }
}

impl BlockPool {
    /// The cache, if there is memory for a call on this request.
    fn cache_to_change(&mut self, request_id: &str) -> PyResult<&mut Cache> {
        self.require_memory(request_id, 0)?;
        Ok(&mut self.cache)
    }

    /// Requires the memory for a call that touches a request's own blocks, and `num_more`.
    fn require_memory(&self, request_id: &str, num_more: usize) -> PyResult<()> {
        let waiting = self.waiting.get(request_id);
        let num_announced = waiting.map_or(0, |waiting| waiting.hashes.len());
        let num_own = self.cache.table_length(request_id).max(num_announced);
        (self.headroom).require(num_more.saturating_add(num_own + request_id.len()))
    }

    /// A request's first allocation, which tells the policy all that is known of its prompt.
    fn start<'py>(
        &mut self,
        py: Python<'py>,
        request_id: &str,
        num_tokens: usize,
        reused: &dyn Chain,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let num_reused = reused.num_hashes().saturating_mul(self.block_size());
        let mut asked = AllocRequest::tokens(num_reused, num_tokens);
        let mut chain = reused;
        if let Some(waiting) = self.waiting.get(request_id) {
            if !starts_with(&waiting.hashes, reused) {
                return Err(InvalidArgumentError::new_err(format!(
                    "request {request_id:?} was enqueued with other hashes than it reuses"
                )));
            }
            chain = &waiting.hashes;
            asked.step.length = num_tokens.max(waiting.num_tokens);
            asked.is_uncounted = waiting.is_preempted;
        } else if !self.looked_up.is_empty() && starts_with(&self.looked_up, reused) {
            chain = &self.looked_up;
            asked.step.length = num_tokens.max(self.looked_up.len() * self.block_size());
        }
        asked.prompt = Prompt {
            num_tokens: asked.step.length,
            ..Prompt::default()
        };
        let granted = self.cache.allocate(request_id, &asked, chain).or_raise()?;
        let new_blocks = PyTuple::new(py, granted.iter().next().unwrap_or_default())?;
        self.looked_up.clear();
        if self.waiting.is_empty() || self.waiting.remove(request_id).is_none() {
            self.headroom.note_arrival();
        }
        Ok(new_blocks)
    }

    /// The end of a TTL that starts now. One of 0 pins nothing.
    fn deadline(&mut self, ttl_s: f64) -> PyResult<Option<u64>> {
        if !(0.0..f64::INFINITY).contains(&ttl_s) {
            let message = format!("ttl_s must be a number, and not negative, got {ttl_s}");
            return Err(InvalidArgumentError::new_err(message));
        }
        let now = nanoseconds_since(*self.epoch.get_or_insert_with(Instant::now));
        Ok((ttl_s > 0.0).then(|| now.saturating_add((ttl_s * 1e9) as u64)))
    }
}

/// A request has published blocks that the pool already had. `apply`, then `commit`.
///
/// Until it is applied it holds nothing, so it may be ignored.
#[pyclass(module = "kvtide")]
pub struct Remap {
    pool: Py<BlockPool>,
    request_id: String,
    published: StepId,
    applied: Option<StepId>,
}

#[pymethods]
impl Remap {
    /// Write the canonical blocks into `page_table`, the request's row. Return how many changed.
    ///
    /// Call it once all that was published before it is written, by other requests too. The
    /// duplicates stay held until `commit`.
    fn apply(&mut self, page_table: &Bound<'_, PyAny>) -> PyResult<usize> {
        if self.applied.is_some() {
            return Err(InvalidArgumentError::new_err(
                "this remap is already applied",
            ));
        }
        let (pool, request) = (self.pool.bind(page_table.py()), &self.request_id);
        // The pool stays borrowed, so that the row's own methods cannot change the plan.
        let mut pool = pool.try_borrow_mut()?;
        let cache = pool.cache_to_change(request)?;
        if !cache.contains(request) {
            // The request has ended and freed its duplicates, so the commit will have no work.
            self.applied = Some(self.published);
            return Ok(0);
        }
        let patches = cache.dedup().plan(request, self.published).or_raise()?;
        write_patches(page_table, cache.blocks(request).or_raise()?[0], &patches)?;
        self.applied = Some(cache.dedup().remap(request, self.published).or_raise()?);
        Ok(patches.iter().map(|patch| patch.blocks.len()).sum())
    }

    /// Release the duplicates. Call it once no step that was given the old table can still run.
    fn commit(&self, py: Python<'_>) -> PyResult<()> {
        let applied = self.applied.ok_or_else(|| {
            InvalidArgumentError::new_err(
                "apply this remap before you commit it: the page table still names the duplicates",
            )
        })?;
        let mut pool = self.pool.bind(py).try_borrow_mut()?;
        (pool.cache_to_change(&self.request_id)?.dedup()).commit(&self.request_id, applied);
        Ok(())
    }

    fn __repr__(&self) -> String {
        let state = self.applied.map_or("not applied", |_| "applied");
        format!("<Remap of request {:?}, {state}>", self.request_id)
    }
}

fn starts_with(hashes: &[BlockHash], prefix: &dyn Chain) -> bool {
    let is_same =
        |index| (prefix.hash_at(index)).is_ok_and(|hash| hashes.get(index) == Some(&hash));
    (0..prefix.num_hashes()).all(is_same)
}

fn nanoseconds_since(epoch: Instant) -> u64 {
    epoch.elapsed().as_nanos() as u64
}
