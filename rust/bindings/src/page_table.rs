//! Writing block ids into a caller's page table, which may be a list, an array or a tensor.

use kvtide_core::BlockId;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyList, PySlice};

use crate::errors::InvalidArgumentError;

/// Replaces `old` with `new` from `start` on, or fails and leaves the row as it was.
pub fn overwrite(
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
