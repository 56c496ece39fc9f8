//! A manager's host tier.

use kvtide_core::{Cache, Host, LoadStatus};
use pyo3::prelude::*;

use crate::arguments::{Count, Hashes};
use crate::errors::{InvalidArgumentError, OrRaise};
use crate::manager::Manager;
use crate::messages::{self, Message, each};

/// The core's `Host`, private to `kvtide`. The core documents each method.
#[pyclass(module = "kvtide._native", frozen)]
pub struct HostTier(Py<Manager>);

#[pymethods]
impl HostTier {
    #[new]
    fn new(manager: Bound<'_, Manager>) -> PyResult<Self> {
        match manager.borrow().0.layout().num_host_blocks() {
            0 => Err(InvalidArgumentError::new_err(
                "the layout has no host blocks",
            )),
            _ => Ok(Self(manager.clone().unbind())),
        }
    }

    fn set_reserve(&self, py: Python<'_>, num_blocks: Count) {
        self.with_host(py, |mut it| it.set_reserve(num_blocks.0));
    }

    fn load(
        &self,
        request_id: &str,
        hashes: Hashes<'_>,
        max_tokens: Count,
        length: Count,
    ) -> PyResult<&'static str> {
        let load = |mut it: Host<'_>| it.load(request_id, &hashes, max_tokens.0, length.0);
        Ok(match self.with_host(hashes.py(), load).or_raise()? {
            LoadStatus::Ready => "ready",
            LoadStatus::Loading => "loading",
            LoadStatus::NoRoom => "no room",
        })
    }

    fn load_early(
        &self,
        request_id: &str,
        hashes: Hashes<'_>,
        max_tokens: Count,
        length: Count,
        headroom: Count,
    ) -> PyResult<()> {
        let (max_tokens, length, headroom) = (max_tokens.0, length.0, headroom.0);
        let load =
            |mut it: Host<'_>| it.load_early(request_id, &hashes, max_tokens, length, headroom);
        self.with_host(hashes.py(), load).or_raise()
    }

    fn num_loaded(&self, py: Python<'_>, request_id: &str) -> PyResult<usize> {
        self.with_cache(py, |it| it.num_loaded(request_id))
            .or_raise()
    }

    fn take_transfers<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let transfers = self.with_host(py, |mut it| it.take_transfers());
        each(py, transfers, messages::transfer)
    }

    fn finish(&self, py: Python<'_>, number: u64) -> PyResult<()> {
        self.with_host(py, |mut it| it.finish(number)).or_raise()
    }

    fn fail(&self, py: Python<'_>, number: u64) -> PyResult<()> {
        self.with_host(py, |mut host| host.fail(number)).or_raise()
    }

    fn withhold(&self, hashes: Hashes<'_>, start: Count, drops_copies: bool) -> PyResult<()> {
        let withhold = |mut host: Host<'_>| host.withhold(&hashes, start.0, drops_copies);
        self.with_host(hashes.py(), withhold).or_raise()
    }

    fn set_stalled(&self, py: Python<'_>, is_stalled: bool) {
        self.with_host(py, |mut it| it.set_stalled(is_stalled));
    }

    fn flush(&self, py: Python<'_>) {
        self.with_host(py, |mut it| it.flush());
    }

    fn reset_device(&self, py: Python<'_>) -> PyResult<()> {
        self.with_cache(py, Cache::reset_device).or_raise()
    }

    #[getter]
    fn has_work(&self, py: Python<'_>) -> bool {
        self.with_host(py, |it| it.has_work())
    }

    #[getter]
    fn awaits_copies(&self, py: Python<'_>) -> bool {
        self.with_cache(py, |it| it.awaits_copies())
    }

    #[getter]
    fn stats<'py>(&self, py: Python<'py>) -> Message<'py> {
        messages::host_stats(py, self.with_host(py, |it| it.stats()))
    }
}

impl HostTier {
    fn with_cache<T>(&self, py: Python<'_>, call: impl FnOnce(&mut Cache) -> T) -> T {
        call(&mut self.0.borrow_mut(py).0)
    }

    fn with_host<T>(&self, py: Python<'_>, call: impl FnOnce(Host<'_>) -> T) -> T {
        self.with_cache(py, |it| {
            call(it.host().expect("the constructor has checked"))
        })
    }
}
