//! Writing block ids into a caller's page table, which may be a list, an array or a tensor.

use kvtide_core::{BlockId, RowPatch};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyList, PySlice};

use crate::errors::InvalidArgumentError;

/// Patches a row that holds the blocks in `table`, or fails and leaves the row as it was.
pub fn write_patches(
    row: &Bound<'_, PyAny>,
    table: &[BlockId],
    patches: &[RowPatch],
) -> PyResult<()> {
    let (Some(first), Some(last)) = (patches.first(), patches.last()) else {
        return Ok(());
    };
    let (start, end) = (first.column, last.column + last.blocks.len());
    let old = &table[start..end];
    let mut new = old.to_vec();
    for patch in patches {
        new[patch.column - start..][..patch.blocks.len()].copy_from_slice(&patch.blocks);
    }
    let ndim = row.getattr_opt("ndim")?.map(|ndim| ndim.extract::<usize>());
    if !row.is_instance_of::<PyList>() && ndim.transpose()? != Some(1) {
        return Err(PyTypeError::new_err(
            "expected the request's row of the page table: a list, or an array or tensor with \
             one dimension",
        ));
    }
    let span = PySlice::new(row.py(), start as isize, end as isize, 1);
    // A GPU's tensor is not read back.
    let is_readable = row
        .getattr_opt("is_cpu")?
        .map_or(Ok(true), |is_cpu| is_cpu.is_truthy())?;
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
    let written = write(&new).and_then(|()| match reads(&row.get_item(&span)?, &new)? {
        true => Ok(()),
        false => Err(PyTypeError::new_err(
            "the page table's type cannot hold these block ids",
        )),
    });
    written.inspect_err(|_| drop(write(old)))
}
