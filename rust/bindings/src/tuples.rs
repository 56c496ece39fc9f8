//! The core's structs as tuples, in which they cross to and from `Manager`.

use kvtide_core::{
    BlockHash, BlockId, Change, Command, Error, Label, NewBlocks, Prompt, SavedState, Step,
};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::arguments::Count;
use crate::errors::exception;

/// The fields of a [`Step`], in order. A tuple crosses faster than an object.
pub type StepArgument = (Count, Count, Count, Count, Count);

pub fn step((start, end, num_slots, num_settled, length): StepArgument) -> Step {
    Step {
        start: start.0,
        end: end.0,
        num_slots: num_slots.0,
        num_settled: num_settled.0,
        length: length.0,
    }
}

/// The fields of a [`Prompt`], in order.
pub type PromptArgument = (Count, Count, Count);

pub fn prompt((num_tokens, junction, num_encoder_tokens): PromptArgument) -> Prompt {
    Prompt {
        num_tokens: num_tokens.0,
        junction: junction.0,
        num_encoder_tokens: num_encoder_tokens.0,
    }
}

/// A request, and the fields of a `Remap`.
pub type RemapResult = (String, u16, usize, Vec<BlockId>);

pub fn tuples(commands: Vec<Command>) -> Vec<(u64, usize, bool)> {
    let commands = commands.into_iter();
    commands
        .map(|it| (it.number, it.extent, it.is_map))
        .collect()
}

/// Each group's new blocks, `()` if there are none, or `None` if the request must wait.
pub fn grant<'py>(
    py: Python<'py>,
    result: Result<NewBlocks<'_>, Error>,
) -> PyResult<Option<Bound<'py, PyTuple>>> {
    match result {
        Ok(blocks) if blocks.is_empty() => Ok(Some(PyTuple::empty(py))),
        Ok(blocks) => {
            let lists: PyResult<Vec<_>> = blocks.iter().map(|ids| PyList::new(py, ids)).collect();
            PyTuple::new(py, lists?).map(Some)
        }
        Err(Error::OutOfBlocks { .. } | Error::NotYetWritten) => Ok(None),
        Err(error) => Err(exception(error)),
    }
}

/// A group, with the position of what was stored or the hash of what was removed. `None` for a reset.
pub type ChangeResult = Option<(u16, usize, Option<BlockHash>)>;

pub fn change(change: Change) -> ChangeResult {
    match change {
        Change::Stored { group, position } => Some((group, position, None)),
        Change::Removed { group, hash } => Some((group, 0, Some(hash))),
        Change::Cleared => None,
    }
}

/// The fields of a [`Label`], in order.
pub type LabelResult = (u16, BlockHash, usize, Option<BlockHash>);

pub fn label(it: Label) -> LabelResult {
    (it.group, it.hash, it.position, it.shorter)
}

/// A request, a group, an offset into the chunk, and a block.
pub type CheckpointResult = (String, u16, usize, BlockId);
/// The fields of a [`SavedState`], in order.
pub type StateResult = (u16, BlockId, usize);

pub fn state(it: SavedState) -> StateResult {
    (it.group, it.block, it.position)
}
