//! The Python bindings of reservations and footprints, for `kvtide._arena`.

use std::sync::Mutex;

use kvtide_memory::backing::{self, ByteRange, CudaBacking, CudaDevice, Error, HostBacking};
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

use crate::arguments::Count;
use crate::errors::InvalidArgumentError;

/// Returns the unit in which memory is mapped on a CUDA device, or on the host for `None`.
#[pyfunction]
#[pyo3(signature = (cuda_device))]
pub fn page_size(py: Python<'_>, cuda_device: Option<Ordinal>) -> PyResult<usize> {
    let Some(Ordinal(ordinal)) = cuda_device else {
        return Ok(HostBacking::PAGE_SIZE);
    };
    let device = py.detach(|| CudaDevice::open(ordinal));
    Ok(device.map_err(exception)?.page_size())
}

/// An address space that never moves, with memory behind the ranges that are mapped.
///
/// A range is `(offset, length)` in bytes. Any thread may call it, and calls run one at a time.
#[pyclass(frozen, module = "kvtide._native")]
pub struct Reservation {
    /// The address of offset 0.
    #[pyo3(get)]
    address: usize,
    /// The size that was asked for, rounded up to whole pages.
    #[pyo3(get)]
    num_bytes: usize,
    /// The number of bytes in a page.
    #[pyo3(get)]
    page_size: usize,
    inner: Mutex<backing::Reservation>,
}

#[pymethods]
impl Reservation {
    #[new]
    #[pyo3(signature = (num_bytes, cuda_device))]
    fn new(py: Python<'_>, num_bytes: Count, cuda_device: Option<Ordinal>) -> PyResult<Self> {
        let reserve = || match cuda_device {
            None => HostBacking::reserve(num_bytes.0).map(backing::Reservation::new),
            Some(Ordinal(ordinal)) => {
                CudaBacking::reserve(&CudaDevice::open(ordinal)?, num_bytes.0)
                    .map(backing::Reservation::new)
            }
        };
        let inner = py.detach(reserve).map_err(exception)?;
        Ok(Self {
            address: inner.address(),
            num_bytes: inner.num_bytes(),
            page_size: inner.page_size(),
            inner: Mutex::new(inner),
        })
    }

    /// The size of the pages that mapped ranges touch.
    #[getter]
    fn mapped_bytes(&self, py: Python<'_>) -> usize {
        self.without_gil(py, |inner| inner.mapped_bytes())
    }

    /// Maps all of the ranges or none. False means that the device is out of memory.
    fn map(&self, py: Python<'_>, ranges: Ranges) -> PyResult<bool> {
        match self.without_gil(py, |inner| inner.map(&ranges.0)) {
            Ok(()) => Ok(true),
            Err(Error::OutOfMemory { .. }) => Ok(false),
            Err(error) => Err(exception(error)),
        }
    }

    /// Undoes a map of equal ranges. Wait first for all work that touches them.
    fn unmap(&self, py: Python<'_>, ranges: Ranges) -> PyResult<()> {
        self.without_gil(py, |inner| inner.unmap(&ranges.0))
            .map_err(exception)
    }

    /// Unmaps everything. Wait first for all work that touches the reservation.
    fn clear(&self, py: Python<'_>) -> PyResult<()> {
        self.without_gil(py, backing::Reservation::clear)
            .map_err(exception)
    }
}

impl Reservation {
    fn without_gil<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut backing::Reservation) -> T + Send,
    ) -> T {
        py.detach(|| call(&mut self.inner.lock().expect("an earlier call panicked")))
    }
}

/// A reservation's page reference counts, with no memory behind them.
#[pyclass(module = "kvtide._native")]
pub struct Footprint(backing::Footprint);

#[pymethods]
impl Footprint {
    #[new]
    fn new(page_size: Count) -> PyResult<Self> {
        backing::Footprint::new(page_size.0)
            .map(Self)
            .map_err(exception)
    }

    /// The size of the pages that the ranges touch.
    #[getter]
    fn mapped_bytes(&self) -> usize {
        self.0.mapped_bytes()
    }

    /// Returns the bytes that adding the ranges would newly map.
    fn cost(&self, ranges: Ranges) -> PyResult<usize> {
        self.0.cost(&ranges.0).map_err(exception)
    }

    /// References the ranges' pages, as `Reservation.map` does.
    fn add(&mut self, ranges: Ranges) -> PyResult<()> {
        self.0.add(&ranges.0).map_err(exception)
    }

    /// Drops those references, as `Reservation.unmap` does.
    fn remove(&mut self, ranges: Ranges) -> PyResult<()> {
        self.0.remove(&ranges.0).map(drop).map_err(exception)
    }
}

/// The number of a CUDA device.
pub struct Ordinal(i32);

impl<'py> FromPyObject<'_, 'py> for Ordinal {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let Count(number) = value.extract()?;
        let too_large = |_| InvalidArgumentError::new_err(format!("no CUDA device is {number}"));
        number.try_into().map(Self).map_err(too_large)
    }
}

/// Byte ranges, from any iterable of `(offset, length)`.
struct Ranges(Vec<ByteRange>);

impl<'py> FromPyObject<'_, 'py> for Ranges {
    type Error = PyErr;

    fn extract(values: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let mut ranges = Vec::new();
        for value in values.try_iter()? {
            let (Count(offset), Count(length)) = value?.extract()?;
            ranges.push(ByteRange { offset, length });
        }
        Ok(Self(ranges))
    }
}

#[cold]
fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::InvalidArgument(_) | Error::NotMapped(_) => InvalidArgumentError::new_err(message),
        Error::OutOfMemory { .. }
        | Error::Unavailable(_)
        | Error::System { .. }
        | Error::Driver { .. } => PyOSError::new_err(message),
    }
}
