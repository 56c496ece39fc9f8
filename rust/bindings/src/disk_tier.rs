//! A manager's disk tier: the core's side of it, which does no I/O.

use kvtide_core::{AdapterId, Disk, DiskFill, DiskOutcome, Wanted};
use pyo3::prelude::*;

use crate::arguments::{Count, Hashes};
use crate::errors::OrRaise;
use crate::manager::Manager;
use crate::messages::{self, Message, each};

type Messages<'py> = Vec<Bound<'py, PyAny>>;

/// The core's `Disk`, private to `kvtide`. The core documents each method.
#[pyclass(module = "kvtide._native", frozen)]
pub struct DiskTier(Py<Manager>);

#[pymethods]
impl DiskTier {
    #[new]
    fn new(manager: Bound<'_, Manager>, num_blocks: Count, block_bytes: Count) -> PyResult<Self> {
        (manager.borrow_mut().0)
            .enable_disk(num_blocks.0, block_bytes.0)
            .or_raise()?;
        Ok(Self(manager.unbind()))
    }

    #[pyo3(signature = (request_id, hashes, max_tokens, length, adapter = None))]
    fn want(
        &self,
        request_id: &str,
        hashes: Hashes<'_>,
        max_tokens: Count,
        length: Count,
        adapter: Option<AdapterId>,
    ) -> PyResult<()> {
        let wanted = Wanted {
            max_tokens: max_tokens.0,
            length: length.0,
            adapter,
        };
        self.with(hashes.py(), |mut disk| {
            disk.want(request_id, &hashes, wanted)
        })
        .or_raise()
    }

    fn must_wait(&self, py: Python<'_>, request_id: &str) -> bool {
        self.with(py, |mut disk| disk.must_wait(request_id))
    }

    fn take_finds<'py>(&self, py: Python<'py>, now: f64) -> PyResult<Messages<'py>> {
        each(
            py,
            self.with(py, |mut disk| disk.take_finds(now)),
            messages::disk_job,
        )
    }

    fn take_transfers<'py>(
        &self,
        py: Python<'py>,
        now: f64,
        wall_time: f64,
        lowest_value: Option<f64>,
        is_throttled: bool,
    ) -> PyResult<(Messages<'py>, Messages<'py>)> {
        let fill = DiskFill {
            wall_time,
            lowest_value,
            is_throttled,
        };
        let (transfers, jobs) = self.with(py, |mut disk| disk.take_transfers(now, fill));
        Ok((
            each(py, transfers, messages::transfer)?,
            each(py, jobs, messages::disk_job)?,
        ))
    }

    /// `outcomes` has a `kvtide._core.presence.Presence` for each key.
    fn end(&self, py: Python<'_>, number: u64, outcomes: &[u8], seconds: f64) -> PyResult<()> {
        let outcomes = outcomes.iter().map(|outcome| match outcome {
            2 => DiskOutcome::Present,
            1 => DiskOutcome::Missing,
            _ => DiskOutcome::Failed,
        });
        let outcomes: Vec<_> = outcomes.collect();
        self.with(py, |mut disk| disk.end(number, &outcomes, seconds))
            .or_raise()
    }

    fn offer_prompt(&self, py: Python<'_>, request_id: &str) -> PyResult<()> {
        self.0.borrow_mut(py).0.offer_prompt(request_id).or_raise()
    }

    fn flush(&self, py: Python<'_>) {
        self.with(py, |mut disk| disk.flush());
    }

    #[getter]
    fn is_stalled(&self, py: Python<'_>) -> bool {
        self.with(py, |disk| disk.is_stalled())
    }

    #[getter]
    fn has_work(&self, py: Python<'_>) -> bool {
        self.with(py, |disk| disk.has_work())
    }

    #[getter]
    fn stats<'py>(&self, py: Python<'py>) -> Message<'py> {
        messages::disk_hits(py, self.with(py, |disk| disk.stats()))
    }
}

impl DiskTier {
    fn with<T>(&self, py: Python<'_>, call: impl FnOnce(Disk<'_>) -> T) -> T {
        call(
            self.0
                .borrow_mut(py)
                .0
                .disk()
                .expect("`new` has enabled it"),
        )
    }
}
