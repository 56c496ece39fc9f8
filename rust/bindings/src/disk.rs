//! The disk tier's folder.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kvtide_disk::{Error, Memory, Options, Store, Usage};
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::errors::InvalidArgumentError;

#[pyclass(frozen, module = "kvtide._native")]
pub struct DiskStore {
    store: Store,
    path: PathBuf,
}

#[pymethods]
impl DiskStore {
    #[new]
    #[pyo3(signature = (
        path, size, *, memory = Vec::new(), num_blocks = 0, write_rate = None, timeout_s = 30.0
    ))]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        size: u64,
        memory: Vec<PyBuffer<u8>>,
        num_blocks: usize,
        write_rate: Option<NonZeroU64>,
        timeout_s: f64,
    ) -> PyResult<Self> {
        let timeout = duration(timeout_s);
        let options = Options {
            size,
            write_rate,
            timeout,
        };
        let store = borrow(memory, num_blocks)
            .and_then(|memory| py.detach(|| Store::open(&path, options, memory)))
            .map_err(|error| exception(&path, error))?;
        Ok(Self { store, path })
    }

    fn lookup(&self, identity: &[u8], keys: Vec<Bound<'_, PyBytes>>) -> PyResult<u64> {
        self.started(self.store.lookup(identity, copy(&keys)))
    }

    fn raise_values(
        &self,
        identity: &[u8],
        keys: Vec<Bound<'_, PyBytes>>,
        values: Vec<f64>,
    ) -> PyResult<u64> {
        self.started(self.store.raise_values(identity, copy(&keys), values))
    }

    fn read(
        &self,
        identity: &[u8],
        keys: Vec<Bound<'_, PyBytes>>,
        blocks: Vec<usize>,
    ) -> PyResult<u64> {
        self.started(self.store.read(identity, copy(&keys), blocks))
    }

    fn write(
        &self,
        identity: &[u8],
        keys: Vec<Bound<'_, PyBytes>>,
        blocks: Vec<usize>,
        values: Vec<f64>,
    ) -> PyResult<u64> {
        self.started(self.store.write(identity, copy(&keys), blocks, values))
    }

    fn write_record(&self, name: String, contents: &[u8]) -> PyResult<u64> {
        self.started(self.store.write_record(name, contents.into()))
    }

    fn read_record(&self, py: Python<'_>, name: &str, timeout_s: f64) -> Option<Vec<u8>> {
        py.detach(|| self.store.read_record(name, duration(timeout_s)))
    }

    fn cancel(&self, job: u64) {
        self.store.cancel(job);
    }

    fn poll<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let convert = |ended: kvtide_disk::Ended| {
            let outcomes: Vec<u8> = ended
                .outcomes
                .iter()
                .map(|&outcome| outcome as u8)
                .collect();
            class(py, "Ended")?.call1((ended.job, outcomes, ended.duration.as_secs_f64()))
        };
        self.store.poll().into_iter().map(convert).collect()
    }

    fn take_faults(&self) -> Vec<String> {
        self.store.take_faults()
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let stats = self.store.stats();
        class(py, "DiskStats")?.call1((
            stats.usage.size,
            stats.usage.used_bytes,
            stats.usage.num_blobs,
            stats.usage.is_full,
            stats.usage.lowest_value,
            stats.read_bytes,
            stats.read_time.as_secs_f64(),
            stats.written_bytes,
            stats.num_evicted,
            stats.num_faults,
            stats.is_stalled,
        ))
    }

    fn wait(&self, py: Python<'_>, timeout_s: f64) -> bool {
        py.detach(|| self.store.wait(duration(timeout_s)))
    }

    fn close(&self, py: Python<'_>, timeout_s: f64) -> bool {
        py.detach(|| self.store.close(duration(timeout_s)))
    }
}

impl DiskStore {
    fn started(&self, job: Result<u64, Error>) -> PyResult<u64> {
        job.map_err(|error| exception(&self.path, error))
    }
}

#[pyfunction]
pub fn disk_status(py: Python<'_>, path: PathBuf) -> PyResult<Option<Bound<'_, PyAny>>> {
    let usage = py.detach(|| kvtide_disk::status(&path));
    let convert = |usage: Usage| {
        class(py, "FolderStatus")?.call1((
            usage.size,
            usage.capacity,
            usage.used_bytes,
            usage.num_blobs,
            usage.written_bytes,
            usage.is_full,
        ))
    };
    usage
        .map_err(|error| exception(&path, error))?
        .map(convert)
        .transpose()
}

#[pyfunction]
pub fn clear_disk(py: Python<'_>, path: PathBuf) -> PyResult<bool> {
    py.detach(|| kvtide_disk::clear(&path))
        .map_err(|error| exception(&path, error))
}

#[allow(unsafe_code)]
fn borrow(buffers: Vec<PyBuffer<u8>>, num_blocks: usize) -> Result<Memory, Error> {
    if buffers
        .iter()
        .any(|buffer| buffer.readonly() || !buffer.is_c_contiguous())
    {
        let problem = "each region of the memory must be writable and contiguous";
        return Err(Error::InvalidArgument(problem.into()));
    }
    let span = |buffer: &PyBuffer<u8>| (buffer.buf_ptr().cast(), buffer.len_bytes());
    let regions: Vec<_> = buffers.iter().map(span).collect();
    // SAFETY: an exported buffer stays where it is until it is released. The stub tells the caller
    // to leave a job's blocks alone, as any reader into a Python buffer must.
    unsafe { Memory::new(&regions, num_blocks, Box::new(buffers)) }
}

fn copy(keys: &[Bound<'_, PyBytes>]) -> Vec<Vec<u8>> {
    keys.iter().map(|key| key.as_bytes().into()).collect()
}

/// A deadline that has passed gives a negative timeout, which waits for nothing.
fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}

fn class<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("kvtide._core.disk")?.getattr(name)
}

fn exception(path: &Path, error: Error) -> PyErr {
    let message = format!("the disk tier in {path:?} {error}");
    match error {
        Error::InvalidArgument(problem) => InvalidArgumentError::new_err(problem),
        Error::Refused(_) => InvalidArgumentError::new_err(message),
        _ => PyOSError::new_err(message),
    }
}
