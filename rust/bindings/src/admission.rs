//! A manager's admission.

use kvtide_core::{AdmissionSettings, Arrival};
use pyo3::prelude::*;

use crate::arguments::{Count, Hashes};
use crate::errors::OrRaise;
use crate::manager::Manager;

/// The core's `Admission`, private to `kvtide`. The core documents each method.
#[pyclass(module = "kvtide._native", frozen)]
pub struct Admission(Py<Manager>);

#[pymethods]
impl Admission {
    #[new]
    fn new(manager: Bound<'_, Manager>, max_wait: f64) -> Self {
        manager
            .borrow_mut()
            .0
            .enable_admission(AdmissionSettings { max_wait });
        Self(manager.unbind())
    }

    /// Begins a step, and returns the number of held requests.
    fn begin_step(&self, py: Python<'_>, now: f64) -> usize {
        self.with(py, |mut admission| {
            admission.begin_step(now);
            admission.stats().num_held
        })
    }

    #[allow(clippy::too_many_arguments, reason = "the fields of an Arrival")]
    fn add(
        &self,
        request_id: &str,
        hashes: Hashes<'_>,
        length: Count,
        priority: i64,
        order: Option<i64>,
        has_run: bool,
        time: f64,
    ) -> PyResult<()> {
        let arrival = Arrival {
            length: length.0,
            priority,
            order,
            has_run,
            time,
        };
        self.with(hashes.py(), |mut admission| {
            admission.add(request_id, arrival, &hashes)
        })
        .or_raise()
    }

    fn choose(&self, py: Python<'_>, may_hold: bool) -> Option<String> {
        self.with(py, |mut admission| admission.choose(may_hold))
    }

    fn take(&self, py: Python<'_>, request_id: &str) {
        self.with(py, |mut admission| admission.take(request_id));
    }

    fn end_holds(&self, py: Python<'_>) {
        self.with(py, |mut admission| admission.end_holds());
    }

    fn junction(&self, py: Python<'_>, request_id: &str, hit: Count) -> usize {
        self.with(py, |admission| admission.junction(request_id, hit.0))
    }

    fn blocks_to_admit(&self, py: Python<'_>, request_id: &str) -> usize {
        self.with(py, |admission| admission.blocks_to_admit(request_id))
    }

    #[getter]
    fn num_waiting(&self, py: Python<'_>) -> usize {
        self.with(py, |admission| admission.num_waiting())
    }

    #[getter]
    fn num_held(&self, py: Python<'_>) -> usize {
        self.with(py, |admission| admission.stats().num_held)
    }

    #[getter]
    fn held_seconds(&self, py: Python<'_>) -> f64 {
        self.with(py, |admission| admission.stats().held_seconds)
    }

    #[getter]
    fn num_saved_tokens(&self, py: Python<'_>) -> u64 {
        self.with(py, |admission| admission.stats().saved_tokens)
    }
}

impl Admission {
    fn with<T>(&self, py: Python<'_>, call: impl FnOnce(kvtide_core::Admission<'_>) -> T) -> T {
        let cache = &mut self.0.borrow_mut(py).0;
        call(cache.admission().expect("the constructor has enabled it"))
    }
}
