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
    fn new(
        manager: Bound<'_, Manager>,
        max_wait: Option<f64>,
        max_queued_requests: Option<Count>,
        max_queued_tokens: Option<Count>,
    ) -> Self {
        manager.borrow_mut().0.enable_admission(AdmissionSettings {
            max_wait,
            max_queued_requests: max_queued_requests.map(|max| max.0),
            max_queued_tokens: max_queued_tokens.map(|max| max.0),
        });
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
        is_prefilled: bool,
        time: f64,
    ) -> PyResult<()> {
        let arrival = Arrival {
            length: length.0,
            priority,
            order,
            has_run,
            is_prefilled,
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

    fn next_in_line(&self, py: Python<'_>, may_hold: bool) -> Option<String> {
        self.with(py, |mut admission| admission.next_in_line(may_hold))
    }

    fn take(&self, py: Python<'_>, request_id: &str) -> bool {
        self.with(py, |mut admission| admission.take(request_id))
    }

    fn abort(&self, py: Python<'_>, request_id: &str, now: f64) {
        self.with(py, |mut admission| admission.abort(request_id, now));
    }

    fn share_step(
        &self,
        py: Python<'_>,
        prefills: Vec<(String, usize)>,
        num_tokens: Count,
        max_chunk: Count,
        num_slots: Count,
        may_hold: bool,
    ) -> Option<usize> {
        self.with(py, |mut admission| {
            admission.share_step(&prefills, num_tokens.0, max_chunk.0, num_slots.0, may_hold)
        })
    }

    fn end_holds(&self, py: Python<'_>) {
        self.with(py, |mut admission| admission.end_holds());
    }

    fn junction(&self, py: Python<'_>, request_id: &str, hit: Count) -> usize {
        self.with(py, |admission| admission.junction(request_id, hit.0))
    }

    fn victim_for(
        &self,
        py: Python<'_>,
        urgent_id: &str,
        running_ids: Vec<String>,
        lacks_slot: bool,
        lacks_blocks: bool,
    ) -> Option<String> {
        self.with(py, |mut admission| {
            admission.victim_for(urgent_id, &running_ids, lacks_slot, lacks_blocks)
        })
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
