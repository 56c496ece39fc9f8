//! A manager's host tier.

use kvtide_core::{Cache, LoadStatus, Tier, Tiers};
use pyo3::prelude::*;

use crate::arguments::{Count, Hashes};
use crate::errors::{InvalidArgumentError, OrRaise};
use crate::manager::Manager;
use crate::messages::{self, Message, each};

/// The core's `Tiers`, private to `kvtide`. The core documents each method.
#[pyclass(module = "kvtide._native", frozen)]
pub struct HostTier(Py<Manager>);

#[pymethods]
impl HostTier {
    #[new]
    fn new(manager: Bound<'_, Manager>) -> PyResult<Self> {
        match manager.borrow().0.layout().has_tiers() {
            true => Ok(Self(manager.clone().unbind())),
            false => Err(InvalidArgumentError::new_err("the layout has no tier")),
        }
    }

    #[pyo3(signature = (step_tokens, steps_in_flight = None, block_bytes = 0))]
    fn configure(
        &self,
        py: Python<'_>,
        step_tokens: usize,
        steps_in_flight: Option<usize>,
        block_bytes: usize,
    ) {
        let call =
            |mut tiers: Tiers<'_>| tiers.configure(step_tokens, steps_in_flight, block_bytes);
        self.with(py, call);
    }

    #[pyo3(signature = (request_id, hashes, max_tokens, length, reserved = None))]
    fn load(
        &self,
        request_id: &str,
        hashes: Hashes<'_>,
        max_tokens: Count,
        length: Count,
        reserved: Option<usize>,
    ) -> PyResult<&'static str> {
        let lengths = (max_tokens.0, length.0);
        let load = |mut tiers: Tiers<'_>| tiers.load(request_id, &hashes, lengths, reserved);
        Ok(match self.with(hashes.py(), load).or_raise()? {
            LoadStatus::Ready => "ready",
            LoadStatus::Loading => "loading",
            LoadStatus::NoRoom => "no room",
        })
    }

    fn take_prefetch_turn(&self, py: Python<'_>, now: f64) -> bool {
        self.with(py, |mut tiers| tiers.take_prefetch_turn(now))
    }

    fn num_loaded(&self, py: Python<'_>, request_id: &str) -> PyResult<usize> {
        self.with_cache(py, |cache| cache.num_loaded(request_id).or_raise())
    }

    fn take_transfers<'py>(&self, py: Python<'py>, now: f64) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let transfers = self.with(py, |mut tiers| tiers.take_transfers(now));
        each(py, transfers, messages::transfer)
    }

    fn end(&self, py: Python<'_>, number: u64, has_succeeded: bool) -> PyResult<()> {
        self.with(py, |mut tiers| tiers.end(number, has_succeeded).or_raise())
    }

    fn copy_at_once(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |mut tiers| tiers.copy_at_once().or_raise())
    }

    fn withhold(&self, hashes: Hashes<'_>, start: Count, drops_copies: bool) -> PyResult<()> {
        let withhold = |mut tiers: Tiers<'_>| tiers.withhold(&hashes, start.0, drops_copies);
        self.with(hashes.py(), withhold).or_raise()
    }

    fn flush(&self, py: Python<'_>) {
        self.with(py, |mut tiers| tiers.flush());
    }

    fn reset_device(&self, py: Python<'_>) -> PyResult<()> {
        self.with_cache(py, Cache::reset_device).or_raise()
    }

    #[getter]
    fn is_stalled(&self, py: Python<'_>) -> bool {
        self.with(py, |tiers| tiers.is_stalled())
    }

    #[getter]
    fn due_time(&self, py: Python<'_>) -> Option<f64> {
        self.with(py, |tiers| tiers.due_time())
    }

    #[getter]
    fn has_work(&self, py: Python<'_>) -> bool {
        self.with(py, |tiers| tiers.has_work())
    }

    #[getter]
    fn awaits_copies(&self, py: Python<'_>) -> bool {
        self.with_cache(py, |cache| cache.awaits_copies())
    }

    #[getter]
    fn stats<'py>(&self, py: Python<'py>) -> Message<'py> {
        messages::host_stats(py, self.with(py, |tiers| tiers.stats(Tier::Host)))
    }
}

impl HostTier {
    fn with_cache<T>(&self, py: Python<'_>, call: impl FnOnce(&mut Cache) -> T) -> T {
        call(&mut self.0.borrow_mut(py).0)
    }

    fn with<T>(&self, py: Python<'_>, call: impl FnOnce(Tiers<'_>) -> T) -> T {
        self.with_cache(py, |cache| call(cache.tiers().expect("`new` has checked")))
    }
}
