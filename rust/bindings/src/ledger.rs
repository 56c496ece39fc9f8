//! The Python bindings of the ledger, which `kvtide_memory::ledger` explains.
//!
//! Every call releases the GIL before it takes the account's mutex.

use kvtide_memory::ledger::{self, Error, Quota, UNLIMITED, Usage, default_folder};
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::InvalidArgumentError;

fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::InvalidArgument(_) | Error::MinimumsDoNotFit(_) => {
            InvalidArgumentError::new_err(message)
        }
        Error::UnreadableRecord { .. } | Error::Folder { .. } => PyOSError::new_err(message),
    }
}

/// A worker's account in the ledger, on one device. Sizes are in bytes.
#[pyclass(frozen, module = "kvtide._native")]
pub struct Account(ledger::Account);

#[pymethods]
impl Account {
    #[new]
    #[pyo3(signature = (device, pool, name, budget, engine_id=None))]
    fn new(
        py: Python<'_>,
        device: &str,
        pool: &str,
        name: &str,
        budget: Option<u64>,
        engine_id: Option<u64>,
    ) -> PyResult<Self> {
        let folder = default_folder();
        let join = || ledger::Account::join(&folder, device, pool, name, budget, engine_id);
        py.detach(join).map(Self).map_err(exception)
    }

    #[getter]
    fn name(&self, py: Python<'_>) -> String {
        py.detach(|| self.0.name())
    }

    #[getter]
    fn mapped(&self, py: Python<'_>) -> u64 {
        py.detach(|| self.0.mapped())
    }

    #[pyo3(signature = (min, max, overhead, capacity, min_growth=0))]
    fn set_quota(
        &self,
        py: Python<'_>,
        min: u64,
        max: u64,
        overhead: u64,
        capacity: u64,
        min_growth: u64,
    ) -> PyResult<()> {
        let quota = Quota {
            min,
            max,
            overhead,
            capacity,
            min_growth,
        };
        py.detach(|| self.0.set_quota(quota)).map_err(exception)
    }

    fn charge(&self, py: Python<'_>, n: u64) -> bool {
        py.detach(|| self.0.charge(n))
    }

    fn max_charge(&self, py: Python<'_>) -> u64 {
        py.detach(|| self.0.max_charge())
    }

    fn credit(&self, py: Python<'_>, n: u64) -> PyResult<()> {
        py.detach(|| self.0.credit(n)).map_err(exception)
    }

    fn report(&self, py: Python<'_>, in_use: u64, cached: u64, needed: u64, is_busy: bool) {
        py.detach(|| {
            self.0.report(Usage {
                in_use,
                cached,
                needed,
                is_busy,
            })
        });
    }

    fn target(&self, py: Python<'_>) -> u64 {
        py.detach(|| self.0.target())
    }

    fn lock_device(&self, py: Python<'_>, reclaim: bool) -> PyResult<()> {
        Ok(py.detach(|| self.0.lock_device(reclaim))?)
    }

    fn unlock_device(&self, py: Python<'_>) {
        py.detach(|| self.0.unlock_device());
    }

    fn is_frozen(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.is_frozen())
    }

    fn owns_lock(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.owns_lock())
    }

    fn reclaimable(&self, py: Python<'_>) -> u64 {
        py.detach(|| self.0.reclaimable())
    }

    fn device_capacity(&self, py: Python<'_>) -> Option<u64> {
        py.detach(|| self.0.device_capacity())
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}

/// Lists the live members on all devices, with a message for each record that cannot be read.
#[pyfunction]
pub fn list_engines(py: Python<'_>) -> PyResult<(Vec<Bound<'_, PyDict>>, Vec<String>)> {
    let folder = default_folder();
    let (members, unreadable) = py
        .detach(|| ledger::list_engines(&folder))
        .map_err(exception)?;
    let rows = members
        .iter()
        .map(|member| row(py, member))
        .collect::<PyResult<_>>()?;
    Ok((rows, unreadable.iter().map(Error::to_string).collect()))
}

/// Converts a member to the dict that `kvtide status` reads.
fn row<'py>(py: Python<'py>, member: &ledger::Member) -> PyResult<Bound<'py, PyDict>> {
    let record = &member.record;
    let row = PyDict::new(py);
    row.set_item("name", &record.name)?;
    row.set_item("device", &record.device)?;
    row.set_item("pool", &record.pool)?;
    row.set_item("engine_id", &record.engine_id)?;
    row.set_item("seat", &member.id)?;
    row.set_item("is_busy", record.usage.is_busy)?;
    for (key, number) in [
        ("pid", record.pid),
        ("pid_namespace", record.pid_namespace),
        ("mapped_bytes", record.mapped),
        ("in_use_bytes", record.usage.in_use),
        ("cached_bytes", record.usage.cached),
        ("needed_bytes", record.usage.needed),
        ("overhead_bytes", record.quota.overhead),
        ("min_bytes", record.quota.min),
    ] {
        row.set_item(key, number)?;
    }
    for (key, bound) in [
        ("max_bytes", record.quota.max),
        ("limit_bytes", record.limit),
        ("budget_bytes", member.pool_budget),
        ("device_room_bytes", member.device_room),
    ] {
        row.set_item(key, (bound != UNLIMITED).then_some(bound))?;
    }
    Ok(row)
}

/// Limits a member, or lifts its limit. `list_engines` gives its id under the key `seat`.
#[pyfunction]
#[pyo3(signature = (member_id, limit))]
pub fn set_limit(py: Python<'_>, member_id: &str, limit: Option<u64>) -> PyResult<()> {
    let folder = default_folder();
    py.detach(|| ledger::set_limit(&folder, member_id, limit))
        .map_err(exception)
}
