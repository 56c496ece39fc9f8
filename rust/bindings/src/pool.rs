//! `kvtide.BlockPool`: the cache for engines other than vLLM.

use kvtide_core::{BlockHash, Cache, Chain, Demand, Layout};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::{BlockIds, Count, Hashes};
use crate::errors::OrRaise;
use crate::remap::Remap;

/// A pool of KV blocks with a prefix cache, for full-attention layers.
///
/// Block 0 is padding and is never handed out. A call that raises has changed nothing.
#[pyclass(module = "kvtide")]
pub struct BlockPool(pub Cache);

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
        self.0.num_available()
    }

    /// Those of the free blocks that a lookup can still find.
    #[getter]
    fn num_evictable_blocks(&self) -> usize {
        self.0.num_idle()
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
        let demand = Demand::tokens(num_reused, num_tokens.0);
        let new_blocks = self.0.allocate(request_id, &demand, chain).or_raise()?;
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
        let now = cache.tick();
        cache.publish(request_id, usize::MAX, &hashes).or_raise()?;
        let has_duplicates = cache.has_new_duplicates(request_id).or_raise()?;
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
        // Borrowed only now, since a generator of ids may itself have called the pool.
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
        let (held, cached) = (self.0.num_held(), self.0.num_idle());
        let (num_blocks, block_size) = (self.num_blocks(), self.block_size());
        format!("<BlockPool of {num_blocks} x {block_size} tokens: {held} held, {cached} cached>")
    }
}
