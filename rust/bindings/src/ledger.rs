//! The Python bindings of the ledger, which `kvtide_memory::ledger` explains.
//!
//! Every call releases the GIL before it takes the account's mutex.

use std::time::Duration;

use kvtide_memory::ledger::{
    self, Claim, Claims, Error, Loan, Quota, SleepRequest, UNLIMITED, Usage, default_folder,
};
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

fn if_bounded(bound: u64) -> Option<u64> {
    (bound != UNLIMITED).then_some(bound)
}

/// `kvtide._elastic.messages.ByteUsage`, which is a tuple.
#[derive(FromPyObject)]
struct ByteUsage(u64, u64, u64, u64, bool, bool, bool);

/// `kvtide._elastic.messages.Claims`, in bytes. Each claim is a ticket and a size.
#[derive(Default, FromPyObject)]
struct ByteClaims(Vec<(u64, u64)>, Option<(u64, u64)>);

impl From<ByteClaims> for Claims {
    fn from(ByteClaims(alone, running): ByteClaims) -> Self {
        let claim = |(ticket, size)| Claim { ticket, size };
        Self {
            alone: alone.into_iter().map(claim).collect(),
            running: running.map(claim),
        }
    }
}

/// What the ledger allows a worker now. Sizes are in bytes, and `None` sets no bound.
#[pyclass(frozen, get_all, module = "kvtide._native")]
pub struct ByteAllowance {
    target: u64,
    spare: u64,
    max_charge: u64,
    reach: u64,
    blocked_ticket: u64,
    granted: u64,
    passing: u64,
    is_over_share: bool,
    is_frozen: bool,
    should_sleep_for_start: bool,
    should_sleep_for_wake: bool,
    limit: Option<u64>,
    budget: Option<u64>,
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
    fn id(&self, py: Python<'_>) -> String {
        py.detach(|| self.0.id())
    }

    #[getter]
    fn mapped(&self, py: Python<'_>) -> u64 {
        py.detach(|| self.0.mapped())
    }

    /// `lendable` is the overhead that sleep frees, for an engine that lends its room.
    #[pyo3(signature = (min, max, overhead, capacity, lendable=None, longest=0))]
    #[expect(clippy::too_many_arguments, reason = "Python names them")]
    fn set_quota(
        &self,
        py: Python<'_>,
        min: u64,
        max: u64,
        overhead: u64,
        capacity: u64,
        lendable: Option<u64>,
        longest: u64,
    ) -> PyResult<bool> {
        let quota = Quota {
            min,
            longest,
            max,
            overhead,
            capacity,
        };
        let loan = lendable.map_or_else(Loan::default, |lendable| Loan {
            min,
            overhead: lendable.min(overhead),
        });
        py.detach(|| self.0.set_lendable_quota(quota, loan))
            .map_err(exception)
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

    #[pyo3(signature = (usage, claims=ByteClaims::default()))]
    fn poll(&self, py: Python<'_>, usage: ByteUsage, claims: ByteClaims) -> ByteAllowance {
        let ByteUsage(in_use, cached, needed, wanted, is_busy, is_asleep, may_sleep) = usage;
        let usage = Usage {
            in_use,
            cached,
            needed,
            is_busy,
            wanted,
            is_asleep,
            may_sleep,
        };
        let allowance = py.detach(|| self.0.poll_with(usage, claims.into()));
        ByteAllowance {
            target: allowance.target,
            spare: allowance.spare,
            max_charge: allowance.max_charge,
            reach: allowance.reach,
            blocked_ticket: allowance.turn.blocked_ticket,
            granted: allowance.turn.granted,
            passing: allowance.turn.passing,
            is_over_share: allowance.turn.is_over_share,
            is_frozen: allowance.is_frozen,
            should_sleep_for_start: allowance.sleep_request == Some(SleepRequest::ForStart),
            should_sleep_for_wake: allowance.sleep_request == Some(SleepRequest::ForWake),
            limit: if_bounded(allowance.limit),
            budget: if_bounded(allowance.budget),
        }
    }

    fn keep_repaired(&self, py: Python<'_>) -> PyResult<()> {
        Ok(py.detach(|| self.0.keep_repaired())?)
    }

    fn lend(&self, py: Python<'_>, overhead: u64) {
        py.detach(|| self.0.lend(overhead));
    }

    fn can_wake(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.can_wake())
    }

    fn try_wake(&self, py: Python<'_>, ticket: u64) -> bool {
        py.detach(|| self.0.try_wake(ticket))
    }

    fn leave_queue(&self, py: Python<'_>, is_waking: bool) {
        py.detach(|| self.0.leave_queue(is_waking));
    }

    fn report_wake(&self, py: Python<'_>, milliseconds: u64) {
        py.detach(|| self.0.report_wake(milliseconds));
    }

    fn ask_neighbours_to_sleep(&self, py: Python<'_>, n: u64) -> bool {
        py.detach(|| self.0.ask_neighbours_to_sleep(n))
    }

    fn set_aside(&self, py: Python<'_>, n: u64) -> u64 {
        py.detach(|| self.0.set_aside(n))
    }

    fn begin_loading(&self, py: Python<'_>) {
        py.detach(|| self.0.begin_loading());
    }

    fn is_neighbour_loading(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.is_neighbour_loading())
    }

    fn neighbours_bytes(&self, py: Python<'_>) -> u64 {
        py.detach(|| self.0.neighbours_bytes())
    }

    fn neighbours_spare_bytes(&self, py: Python<'_>) -> u64 {
        py.detach(|| self.0.neighbours_spare_bytes())
    }

    fn lease_device(&self, py: Python<'_>) {
        py.detach(|| self.0.lease_device());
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

    fn device_capacity(&self, py: Python<'_>) -> Option<u64> {
        py.detach(|| self.0.device_capacity())
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}

/// The receiving end of the nudges for some workers on this host.
#[pyclass(frozen, module = "kvtide._native")]
pub struct NudgeListener(ledger::NudgeListener);

#[pymethods]
impl NudgeListener {
    #[new]
    fn new(member_ids: Vec<String>) -> PyResult<Self> {
        Ok(Self(ledger::NudgeListener::new(
            &default_folder(),
            &member_ids,
        )?))
    }

    fn wait(&self, py: Python<'_>, milliseconds: u64) -> PyResult<bool> {
        Ok(py.detach(|| self.0.wait(Duration::from_millis(milliseconds)))?)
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
    row.set_item("state", state(record))?;
    let wake_seconds = record.sleep.wake_ms.map(|ms| ms as f64 / 1000.0);
    row.set_item("wake_seconds", wake_seconds)?;
    for (key, number) in [
        ("pid", record.pid),
        ("pid_namespace", record.pid_namespace),
        ("mapped_bytes", record.mapped),
        ("in_use_bytes", record.usage.in_use),
        ("cached_bytes", record.usage.cached),
        ("needed_bytes", record.usage.needed),
        ("overhead_bytes", record.quota.overhead),
        ("min_bytes", record.quota.min.max(record.sleep.loan.min)),
        ("longest_request_bytes", record.quota.longest),
    ] {
        row.set_item(key, number)?;
    }
    for (key, bound) in [
        ("max_bytes", record.quota.max),
        ("limit_bytes", record.limit),
        ("budget_bytes", member.pool_budget),
        ("device_room_bytes", member.device_room),
    ] {
        row.set_item(key, if_bounded(bound))?;
    }
    Ok(row)
}

fn state(record: &ledger::Record) -> &'static str {
    match record.usage {
        Usage {
            is_asleep: true, ..
        } => "asleep",
        Usage { is_busy: true, .. } => "busy",
        _ if record.is_starting() => "starting",
        _ => "idle",
    }
}

/// Limits a member, or lifts its limit. `list_engines` gives its id under the key `seat`.
#[pyfunction]
#[pyo3(signature = (member_id, limit))]
pub fn set_limit(py: Python<'_>, member_id: &str, limit: Option<u64>) -> PyResult<()> {
    let folder = default_folder();
    py.detach(|| ledger::set_limit(&folder, member_id, limit))
        .map_err(exception)
}

/// Sets a pool's budget on several devices. If its minimums do not fit on one, no device changes.
#[pyfunction]
pub fn set_budgets(py: Python<'_>, pool: &str, budgets: Vec<(String, u64)>) -> PyResult<()> {
    let folder = default_folder();
    let set = || {
        for (device, budget) in &budgets {
            ledger::check_budget(&folder, device, pool, *budget)?;
        }
        (budgets.iter())
            .try_for_each(|(device, budget)| ledger::set_budget(&folder, device, pool, *budget))
    };
    py.detach(set).map_err(exception)
}
