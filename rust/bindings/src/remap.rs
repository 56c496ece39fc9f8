//! `kvtide.Remap`: moving an engine's own page table to the canonical blocks.

use kvtide_core::{BlockId, Moment};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyList, PySlice};

use crate::errors::{InvalidArgumentError, OrRaise};
use crate::pool::BlockPool;

/// A request has published blocks that the pool already had. `apply`, then `commit`.
///
/// Until it is applied it holds nothing, so it may be ignored.
#[pyclass(module = "kvtide")]
pub struct Remap {
    pool: Py<BlockPool>,
    request_id: String,
    published: Moment,
    applied: Option<Moment>,
}

impl Remap {
    pub fn new(pool: Py<BlockPool>, request_id: &str, published: Moment) -> Self {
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
        // Borrowed throughout, so that the row's own methods cannot change the plan under us.
        let cache = &mut pool.try_borrow_mut()?.0;
        if !cache.contains(request) {
            // Its duplicates went with it. No merge was made at this moment, so no commit finds one.
            self.applied = Some(self.published);
            return Ok(0);
        }
        let remaps = cache.plan_merge(request, self.published).or_raise()?;
        if let (Some(first), Some(last)) = (remaps.first(), remaps.last()) {
            let (start, end) = (first.column, last.column + last.blocks.len());
            let old = &cache.blocks(request).or_raise()?[0][start..end];
            let mut new = old.to_vec();
            for remap in &remaps {
                new[remap.column - start..][..remap.blocks.len()].copy_from_slice(&remap.blocks);
            }
            overwrite(page_table, start, old, &new)?;
        }
        self.applied = Some(cache.merge(request, self.published).or_raise()?);
        Ok(remaps.iter().map(|remap| remap.blocks.len()).sum())
    }

    /// Release the duplicates. Call it once no step that was given the old table can still run.
    fn commit(&self, py: Python<'_>) -> PyResult<()> {
        let applied = self.applied.ok_or_else(|| {
            InvalidArgumentError::new_err(
                "apply this remap before you commit it: the page table still names the duplicates",
            )
        })?;
        let cache = &mut self.pool.bind(py).try_borrow_mut()?.0;
        cache.commit(&self.request_id, applied);
        Ok(())
    }

    fn __repr__(&self) -> String {
        let state = self.applied.map_or("not applied", |_| "applied");
        format!("<Remap of request {:?}, {state}>", self.request_id)
    }
}

/// Replaces `old` with `new` from `start` on, or leaves it.
fn overwrite(
    row: &Bound<'_, PyAny>,
    start: usize,
    old: &[BlockId],
    new: &[BlockId],
) -> PyResult<()> {
    let (py, end) = (row.py(), start + old.len());
    let ndim = row.getattr_opt("ndim")?.map(|ndim| ndim.extract::<usize>());
    if !row.is_instance_of::<PyList>() && ndim.transpose()? != Some(1) {
        return Err(PyTypeError::new_err(
            "expected the request's row of the page table: a list, or an array or tensor with \
             one dimension",
        ));
    }
    let span = PySlice::new(py, start as isize, end as isize, 1);
    // A GPU's tensor is not read back.
    let is_readable = row
        .getattr_opt("is_cpu")?
        .map_or(Ok(true), |it| it.is_truthy())?;
    let reads = |entries: &Bound<'_, PyAny>, ids: &[BlockId]| match entries.getattr_opt("tolist")? {
        _ if !is_readable => Ok(true),
        Some(tolist) => tolist.call0()?.eq(ids),
        None => entries.eq(ids),
    };
    if row.len()? < end || !reads(&row.get_item(&span)?, old)? {
        return Err(InvalidArgumentError::new_err(format!(
            "this is not the request's page table: entries {start} to {} differ from its blocks",
            end - 1
        )));
    }
    let write = |ids: &[BlockId]| match row.getattr_opt("new_tensor")? {
        Some(new_tensor) => row.set_item(&span, new_tensor.call1((ids,))?),
        None => row.set_item(&span, ids),
    };
    // An array can fail halfway, and one of floats can round.
    let written = write(new).and_then(|()| match reads(&row.get_item(&span)?, new)? {
        true => Ok(()),
        false => Err(PyTypeError::new_err(
            "the page table's type cannot hold these block ids",
        )),
    });
    written.inspect_err(|_| drop(write(old)))
}
