//! The core's structs as the named tuples of `kvtide._core.messages`, in both directions.

use kvtide_core::{
    BlockHashes, Checkpoint, Command, DiskJob, DiskOperation, DiskStats, Error, Event, Hint, Hit,
    NewBlocks, Prompt, RowPatch, SavedState, Step, Tier, TierStats, Transfer,
};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyList, PyTuple, PyType};

use crate::arguments::Count;
use crate::errors::exception;

/// The fields of a [`Step`]. It crosses for every request at every step, so it is a plain tuple.
#[derive(FromPyObject)]
pub struct StepArgument(Count, Count, Count, Count, Count);

impl From<StepArgument> for Step {
    fn from(StepArgument(start, end, num_slots, num_confirmed, length): StepArgument) -> Self {
        Self {
            start: start.0,
            end: end.0,
            num_slots: num_slots.0,
            num_confirmed: num_confirmed.0,
            length: length.0,
        }
    }
}

/// A `Prompt`, read by position because that is faster than by name.
#[derive(FromPyObject)]
pub struct PromptArgument(Count, Count, Count);

impl From<PromptArgument> for Prompt {
    fn from(PromptArgument(num_tokens, junction, num_encoder_tokens): PromptArgument) -> Self {
        Self {
            num_tokens: num_tokens.0,
            junction: junction.0,
            num_encoder_tokens: num_encoder_tokens.0,
        }
    }
}

#[derive(FromPyObject)]
pub struct HintArgument {
    priority: i16,
    ttl_deadline: Option<u64>,
    releases: bool,
    num_tokens: Option<Count>,
    pub session: Option<i64>,
}

impl From<HintArgument> for Hint {
    fn from(it: HintArgument) -> Self {
        Self {
            priority: it.priority,
            ttl_deadline: it.ttl_deadline,
            releases: it.releases,
            num_tokens: it.num_tokens.map(|count| count.0),
        }
    }
}

pub type Message<'py> = PyResult<Bound<'py, PyAny>>;

/// Builds the named tuple of this name from its fields.
macro_rules! named {
    ($py:expr, $name:ident($($field:expr),*)) => {{
        static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let class = CLASS.import($py, "kvtide._core.messages", stringify!($name))?;
        class.call1(PyTuple::new::<Bound<'_, PyAny>, _>(
            $py,
            [$(pyo3::IntoPyObjectExt::into_bound_py_any($field, $py)?),*],
        )?)
    }};
}

pub fn hit(py: Python<'_>, it: Hit) -> Message<'_> {
    named!(
        py,
        Hit(PyTuple::new(py, it.blocks)?, it.num_tokens, it.junction)
    )
}

pub fn row_patch(py: Python<'_>, (request, it): (String, RowPatch)) -> Message<'_> {
    named!(py, RowPatch(request, it.group, it.column, it.blocks))
}

pub fn checkpoint(py: Python<'_>, (request, it): (String, Checkpoint)) -> Message<'_> {
    named!(py, Checkpoint(request, it.group, it.offset, it.block))
}

pub fn saved_state(py: Python<'_>, it: SavedState) -> Message<'_> {
    named!(py, SavedState(it.group, it.block, it.position))
}

pub fn block_hashes(py: Python<'_>, it: BlockHashes) -> Message<'_> {
    named!(
        py,
        BlockHashes(it.group, it.hash, it.num_tokens, it.partial_hash)
    )
}

pub fn command(py: Python<'_>, it: Command) -> Message<'_> {
    named!(py, Command(it.number, it.extent, it.is_map))
}

pub fn transfer(py: Python<'_>, it: Transfer) -> Message<'_> {
    named!(
        py,
        Transfer(it.number, it.request, it.device_blocks, it.tier_blocks)
    )
}

pub fn host_stats(py: Python<'_>, it: TierStats) -> Message<'_> {
    let (in_both, only) = (it.usage.in_use, it.usage.evictable);
    named!(py, HostStats(in_both, only, it.num_stored, it.num_loaded))
}

/// A key is its hash and then its group, in two bytes with the lower first.
pub fn disk_job(py: Python<'_>, job: DiskJob) -> Message<'_> {
    let operation = match job.operation {
        DiskOperation::Find => "find",
        DiskOperation::Keep => "keep",
        DiskOperation::Read => "read",
        DiskOperation::Write => "write",
    };
    let keys = job.keys.iter().map(|key| {
        let mut bytes = [0; 34];
        bytes[..32].copy_from_slice(&key.hash);
        bytes[32..].copy_from_slice(&key.group.to_le_bytes());
        PyBytes::new(py, &bytes)
    });
    let keys = PyList::new(py, keys)?;
    named!(
        py,
        DiskJob(
            job.number,
            operation,
            job.request,
            job.adapter,
            keys,
            job.host_blocks,
            job.values
        )
    )
}

pub fn disk_hits(py: Python<'_>, stats: DiskStats) -> Message<'_> {
    named!(py, DiskHits(stats.num_hit_tokens, stats.num_unread_tokens))
}

pub fn event(py: Python<'_>, it: Event) -> Message<'_> {
    match it {
        Event::Published { group, position } => named!(py, Published(group, position)),
        Event::Removed { group, hash } => named!(py, Removed(group, hash)),
        Event::Loaded { group, hash } => named!(py, Loaded(group, hash)),
        Event::InTier {
            tier: Tier::Host,
            group,
            hash,
            is_stored,
        } => named!(py, OnHost(group, hash, is_stored)),
        Event::Cleared => named!(py, Cleared()),
    }
}

/// Converts each of some results.
pub fn each<'py, T>(
    py: Python<'py>,
    results: Vec<T>,
    convert: fn(Python<'py>, T) -> Message<'py>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    results.into_iter().map(|it| convert(py, it)).collect()
}

/// Each group's new blocks, or `()` if there are none, or `None` if the request must wait.
pub fn new_blocks<'py>(
    py: Python<'py>,
    result: Result<NewBlocks<'_>, Error>,
) -> PyResult<Option<Bound<'py, PyTuple>>> {
    match result {
        Ok(blocks) if blocks.is_empty() => Ok(Some(PyTuple::empty(py))),
        Ok(blocks) => {
            let lists: PyResult<Vec<_>> = blocks.iter().map(|ids| PyList::new(py, ids)).collect();
            PyTuple::new(py, lists?).map(Some)
        }
        Err(Error::OutOfBlocks { .. } | Error::AwaitsCopies { .. } | Error::NotYetWritten) => {
            Ok(None)
        }
        Err(error) => Err(exception(error)),
    }
}
