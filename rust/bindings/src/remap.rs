//! `kvtide.Remap`: moving a request of a `BlockPool` off its duplicate blocks.

use kvtide_core::StepId;
use pyo3::prelude::*;

use crate::errors::{InvalidArgumentError, OrRaise};
use crate::page_table::overwrite;
use crate::pool::BlockPool;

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
    pub fn new(pool: Py<BlockPool>, request_id: &str, published: StepId) -> Self {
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
        let mut pool = pool.try_borrow_mut()?;
        let cache = pool.cache_to_change(request)?;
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
        let mut pool = self.pool.bind(py).try_borrow_mut()?;
        (pool.cache_to_change(&self.request_id)?.dedup()).commit(&self.request_id, applied);
        Ok(())
    }

    fn __repr__(&self) -> String {
        let state = self.applied.map_or("not applied", |_| "applied");
        format!("<Remap of request {:?}, {state}>", self.request_id)
    }
}
