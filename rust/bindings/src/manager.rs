//! The cache as vLLM's scheduler drives it: several groups, and one crossing for a request's step.

use kvtide_core::{BlockId, Cache, Demand, Detached, Error, Group, LayerKind, Layout};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::arguments::{BlockIds, Count, Hashes};
use crate::errors::{InvalidArgumentError, OrRaise, exception};

/// Private to `kvtide.vllm`. Each method is the core's of the same name.
#[pyclass(module = "kvtide._native")]
pub struct Manager(Cache);

/// A request's blocks between `Manager.detach` and `Manager.release`.
#[pyclass(module = "kvtide._native")]
pub struct DetachedBlocks(Option<Detached>);

/// What `Manager.estimate_hit` remembers of one request.
#[pyclass(module = "kvtide._native")]
pub struct Bookmark(kvtide_core::Bookmark);

#[pymethods]
impl Bookmark {
    #[new]
    fn new() -> Self {
        Self(kvtide_core::Bookmark::default())
    }
}

#[pymethods]
impl Manager {
    #[new]
    fn new(num_blocks: Count, block_sizes: Vec<Count>, hash_size: Count) -> PyResult<Self> {
        let kind = LayerKind::FullAttention;
        let groups = block_sizes
            .iter()
            .map(|&Count(block_size)| Group { kind, block_size });
        let layout = Layout::new(num_blocks.0, groups.collect(), hash_size.0).or_raise()?;
        Ok(Self(Cache::new(layout)))
    }

    #[getter]
    fn num_available(&self) -> usize {
        self.0.num_available()
    }

    #[getter]
    fn num_held(&self) -> usize {
        self.0.num_held()
    }

    /// The hit's blocks and its length in tokens.
    fn lookup<'py>(
        &self,
        py: Python<'py>,
        hashes: Hashes<'_>,
        max_tokens: Count,
    ) -> PyResult<(Bound<'py, PyTuple>, usize)> {
        let hit = self.0.lookup(&hashes, max_tokens.0).or_raise()?;
        Ok((PyTuple::new(py, hit.blocks)?, hit.num_tokens))
    }

    fn estimate_hit(
        &self,
        hashes: Hashes<'_>,
        max_tokens: Count,
        last: &mut Bookmark,
    ) -> PyResult<usize> {
        self.0
            .estimate_hit(&hashes, max_tokens.0, &mut last.0)
            .or_raise()
    }

    /// Allocates, then publishes the first `num_written` tokens.
    ///
    /// Returns each group's new blocks, `()` if none was needed, or `None` if they do not fit.
    #[allow(clippy::too_many_arguments, reason = "positional ones cross fastest")]
    fn allocate<'py>(
        &mut self,
        py: Python<'py>,
        request_id: &str,
        hashes: Hashes<'_>,
        num_written: Count,
        num_tokens: Count,
        num_reused: Count,
        must_fit: Count,
        headroom: Count,
    ) -> PyResult<Option<Bound<'py, PyTuple>>> {
        let demand = Demand {
            num_tokens: num_tokens.0,
            num_reused: num_reused.0,
            must_fit: must_fit.0,
            headroom: headroom.0,
        };
        let new_blocks = match self.0.allocate(request_id, demand, &hashes) {
            Ok(groups) if groups.clone().all(<[_]>::is_empty) => PyTuple::empty(py),
            Ok(groups) => {
                let lists: PyResult<Vec<_>> =
                    groups.map(|blocks| PyList::new(py, blocks)).collect();
                PyTuple::new(py, lists?)?
            }
            Err(Error::OutOfBlocks { .. }) => return Ok(None),
            Err(error) => return Err(exception(error)),
        };
        self.publish(request_id, hashes, num_written)?;
        Ok(Some(new_blocks))
    }

    fn publish(
        &mut self,
        request_id: &str,
        hashes: Hashes<'_>,
        num_written: Count,
    ) -> PyResult<()> {
        self.0
            .publish(request_id, num_written.0, &hashes)
            .or_raise()
    }

    fn withdraw(&mut self, request_id: &str, num_written: Count) -> PyResult<()> {
        self.0.withdraw(request_id, num_written.0).or_raise()
    }

    fn blocks<'py>(&self, py: Python<'py>, request_id: &str) -> PyResult<Bound<'py, PyTuple>> {
        let groups: &[Vec<BlockId>] = self.0.blocks(request_id).or_raise()?;
        PyTuple::new(py, groups)
    }

    fn num_published(&self, request_id: &str) -> PyResult<usize> {
        self.0.num_published(request_id).or_raise()
    }

    fn free(&mut self, request_id: &str) -> PyResult<()> {
        self.0.free(request_id).or_raise()
    }

    fn detach(&mut self, request_id: &str) -> PyResult<DetachedBlocks> {
        Ok(DetachedBlocks(Some(self.0.detach(request_id).or_raise()?)))
    }

    fn release(&mut self, blocks: &mut DetachedBlocks) -> PyResult<()> {
        let twice = || InvalidArgumentError::new_err("these blocks are already released");
        self.0.release(blocks.0.take().ok_or_else(twice)?);
        Ok(())
    }

    fn evict(&mut self, block_ids: BlockIds) -> PyResult<()> {
        self.0.evict(&block_ids.0).or_raise()
    }

    fn reset(&mut self) -> PyResult<()> {
        self.0.reset().or_raise()
    }

    fn check_integrity(&self) -> PyResult<()> {
        self.0.check_integrity().or_raise()
    }

    fn __contains__(&self, request_id: &str) -> bool {
        self.0.contains(request_id)
    }
}
