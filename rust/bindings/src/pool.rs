//! `kvtide.BlockPool` and `kvtide.Remap`: the cache for engines other than vLLM.

use kvtide_core::{AllocRequest, BlockHash, Cache, Chain, Layout, StepId};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::{BlockIds, Count, Hashes};
use crate::errors::{InvalidArgumentError, OrRaise};
use crate::page_table::overwrite;

/// A pool of KV blocks with a prefix cache, for full-attention layers.
///
/// Block 0 is padding and is never handed out. A call that raises has changed nothing.
#[pyclass(module = "kvtide")]
pub struct BlockPool(Cache);

#[pymethods]
impl BlockPool {
    #[new]
    fn new(num_blocks: Count, block_size: Count) -> PyResult<Self> {
        let layout = Layout::dense(num_blocks.0, block_size.0).or_raise()?;
        Ok(Self(Cache::new(layout)))
    }

    /// Blocks in the pool, block 0 included.
    #[getter]
    fn num_blocks(&self) -> usize {
        self.0.layout().num_blocks()
    }

    /// Tokens in one block.
    #[getter]
    fn block_size(&self) -> usize {
        self.0.layout().groups()[0].block_size
    }

    /// Blocks that no request holds, cached or not.
    #[getter]
    fn num_free_blocks(&self) -> usize {
        self.0.usage().free()
    }

    /// Those of the free blocks that a lookup can still find.
    #[getter]
    fn num_evictable_blocks(&self) -> usize {
        self.0.usage().evictable
    }

    /// Duplicates that commits have released so far.
    #[getter]
    fn num_merged_blocks(&self) -> u64 {
        self.0.num_merged()
    }

    /// The blocks of the longest cached prefix of `hashes`. Changes nothing.
    fn lookup<'py>(&self, py: Python<'py>, hashes: Hashes<'_>) -> PyResult<Bound<'py, PyTuple>> {
        let hit = self.0.lookup(&hashes, usize::MAX, usize::MAX).or_raise()?;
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
        let chain: &dyn Chain = match &reuse_hashes {
            Some(hashes) => hashes,
            None => &[] as &[BlockHash; 0],
        };
        let num_reused = chain.num_hashes().saturating_mul(self.block_size());
        let asked = AllocRequest::tokens(num_reused, num_tokens.0);
        let new_blocks = self.0.allocate(request_id, &asked, chain).or_raise()?;
        PyTuple::new(py, new_blocks.iter().next().unwrap_or_default())
    }

    /// The request's blocks, in token order.
    fn block_table<'py>(&self, py: Python<'py>, request_id: &str) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.blocks(request_id).or_raise()?[0])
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
        let cache = &mut pool.try_borrow_mut()?.0;
        let now = cache.begin_step();
        cache.publish(request_id, usize::MAX, &hashes).or_raise()?;
        let has_duplicates = cache.dedup().has_new_duplicates(request_id).or_raise()?;
        Ok(has_duplicates.then(|| Remap::new(pool.clone().unbind(), request_id, now)))
    }

    /// Unpublish what the request published past its first `num_written` tokens.
    fn withdraw(&mut self, request_id: &str, num_written: Count) -> PyResult<()> {
        self.0.withdraw(request_id, num_written.0).or_raise()
    }

    /// End a request. What it published stays cached until the blocks are needed.
    fn free(&mut self, request_id: &str) -> PyResult<()> {
        self.0.free(request_id).or_raise()
    }

    /// Hide these blocks from lookups. Requests keep those that they hold.
    fn evict(pool: &Bound<'_, Self>, block_ids: BlockIds) -> PyResult<()> {
        // The pool is borrowed only now, since a generator of ids may itself have called the pool.
        pool.try_borrow_mut()?.0.evict(&block_ids.0).or_raise()
    }

    /// Forget every cached prefix. No request may hold a block.
    fn reset(&mut self) -> PyResult<()> {
        self.0.reset().or_raise()
    }

    /// Raise `IntegrityError` unless all the pool's records agree. Takes linear time.
    fn check_integrity(&self) -> PyResult<()> {
        self.0.check_integrity().or_raise()
    }

    fn __contains__(&self, request_id: &str) -> bool {
        self.0.contains(request_id)
    }

    fn __repr__(&self) -> String {
        let (held, cached) = (self.0.usage().in_use, self.0.usage().evictable);
        let (num_blocks, block_size) = (self.num_blocks(), self.block_size());
        format!("<BlockPool of {num_blocks} x {block_size} tokens: {held} held, {cached} cached>")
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

impl Remap {
    fn new(pool: Py<BlockPool>, request_id: &str, published: StepId) -> Self {
        Self {
            pool,
            request_id: request_id.to_owned(),
            published,
            applied: None,
        }
    }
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
        let cache = &mut pool.try_borrow_mut()?.0;
        if !cache.contains(request) {
            // Its duplicates are freed. No remap was made in this step, so a commit finds none.
            self.applied = Some(self.published);
            return Ok(0);
        }
        let patches = cache.dedup().plan(request, self.published).or_raise()?;
        if let (Some(first), Some(last)) = (patches.first(), patches.last()) {
            let (start, end) = (first.column, last.column + last.blocks.len());
            let old = &cache.blocks(request).or_raise()?[0][start..end];
            let mut new = old.to_vec();
            for patch in &patches {
                new[patch.column - start..][..patch.blocks.len()].copy_from_slice(&patch.blocks);
            }
            overwrite(page_table, start, old, &new)?;
        }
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
        let cache = &mut self.pool.bind(py).try_borrow_mut()?.0;
        cache.dedup().commit(&self.request_id, applied);
        Ok(())
    }

    fn __repr__(&self) -> String {
        let state = self.applied.map_or("not applied", |_| "applied");
        format!("<Remap of request {:?}, {state}>", self.request_id)
    }
}
