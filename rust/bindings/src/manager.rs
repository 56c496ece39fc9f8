//! The cache as vLLM's scheduler drives it. One request's step crosses into Rust only once.

use std::collections::HashSet;

use kvtide_core::{
    AdapterId, AllocRequest, BlockId, Cache, Ending, GroupId, Movable, StepId, Weights,
};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};

use crate::arguments::{BlockIds, Count, Hash, Hashes};
use crate::errors::{InvalidArgumentError, OrRaise};
use crate::layout::LayoutArgument;
use crate::messages::{self, HintArgument, Message, PromptArgument, StepArgument, each};

type Messages<'py> = Vec<Bound<'py, PyAny>>;

/// The core's `Cache`, private to `kvtide`. The core documents each method.
#[pyclass(module = "kvtide._native")]
pub struct Manager(pub Cache);

/// Blocks that stay in use until `Manager.finish_free`.
#[pyclass(module = "kvtide._native")]
pub struct DeferredFree(Option<kvtide_core::DeferredFree>);

/// What `Manager.estimate_hit` remembers of one request.
#[pyclass(module = "kvtide._native")]
pub struct LookupCursor(kvtide_core::LookupCursor);

#[pymethods]
impl LookupCursor {
    #[new]
    fn new() -> Self {
        Self(kvtide_core::LookupCursor::default())
    }
}

#[pymethods]
impl Manager {
    #[new]
    fn new(layout: LayoutArgument) -> PyResult<Self> {
        layout.build().map(Self)
    }

    // The whole cache

    #[getter]
    fn num_in_use(&self) -> usize {
        self.0.usage().in_use
    }

    #[getter]
    fn num_free(&self) -> usize {
        self.0.usage().free()
    }

    #[getter]
    fn num_empty(&self) -> usize {
        self.0.usage().empty
    }

    #[getter]
    fn num_evictable(&self) -> usize {
        self.0.usage().evictable
    }

    #[getter]
    fn num_merged(&self) -> u64 {
        self.0.num_merged()
    }

    #[getter]
    fn num_evicted(&self) -> u64 {
        self.0.num_evicted()
    }

    #[getter]
    fn num_displaced(&self) -> u64 {
        self.0.num_displaced()
    }

    #[getter]
    fn missed_tokens<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let misses = self.0.misses();
        let mut by_cause = vec![
            ("never_seen", misses.never_seen),
            ("evicted", misses.evicted),
            ("state_missing", misses.state_missing),
            ("given_away", misses.given_away),
            ("unaligned_tail", misses.unaligned_tail),
        ];
        if self.0.layout().has_tiers() {
            by_cause.extend([
                ("not_stored", misses.not_stored),
                ("not_loaded", misses.not_loaded),
            ]);
        }
        by_cause.into_py_dict(py)
    }

    fn enable_lru_estimates(&mut self) {
        self.0.enable_lru_estimates();
    }

    /// The tokens that LRU would have hit, by the scale of its pool.
    #[getter]
    fn lru_hit_tokens<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let scales = kvtide_core::LRU_SCALES.into_iter();
        scales.zip(self.0.lru_hit_tokens()).into_py_dict(py)
    }

    fn blocks_to_serve(&self, length: Count) -> usize {
        self.0.layout().blocks_to_serve(length.0)
    }

    #[getter]
    fn has_extra_checkpoints(&self) -> bool {
        self.0.layout().has_extra_checkpoints()
    }

    #[getter]
    fn checkpoint_spacing(&self) -> usize {
        self.0.layout().checkpoint_spacing()
    }

    #[getter]
    fn min_tokens_before_tail(&self) -> usize {
        self.0.layout().min_tokens_before_tail()
    }

    fn evict(&mut self, block_ids: BlockIds) -> PyResult<()> {
        self.0.evict(&block_ids.0).or_raise()
    }

    fn reset(&mut self) -> PyResult<()> {
        self.0.reset().or_raise()
    }

    fn record_events(&mut self) {
        self.0.record_events();
    }

    fn take_events<'py>(&mut self, py: Python<'py>) -> PyResult<Messages<'py>> {
        each(py, self.0.take_events(), messages::event)
    }

    fn check_integrity(&self) -> PyResult<()> {
        self.0.check_integrity().or_raise()
    }

    // What has been learned, across a restart.

    fn export_learned(&self, max_bytes: usize) -> Vec<u8> {
        self.0.export_learned(max_bytes)
    }

    fn import_learned(&mut self, learned: &[u8]) -> PyResult<()> {
        self.0.import_learned(learned).or_raise()
    }

    // A change of weights. With no adapter, it is of the model's own.

    fn invalidate(&mut self, adapter: Option<AdapterId>) {
        (self.0).invalidate(adapter.map_or(Weights::Model, Weights::Adapter));
    }

    fn keep(&mut self, adapter: Option<AdapterId>) {
        (self.0).keep(adapter.map_or(Weights::Model, Weights::Adapter));
    }

    fn may_publish(&self, request_id: &str) -> bool {
        self.0.may_publish(request_id)
    }

    #[getter]
    fn has_old_blocks(&self) -> bool {
        self.0.has_old_blocks()
    }

    // A request that waits

    fn lookup<'py>(&self, hashes: Hashes<'py>, max_tokens: Count, length: Count) -> Message<'py> {
        let hit = self.0.lookup(&hashes, max_tokens.0, length.0).or_raise()?;
        messages::hit(hashes.py(), hit)
    }

    fn estimate_hit(
        &self,
        hashes: Hashes<'_>,
        max_tokens: Count,
        cursor: &mut LookupCursor,
    ) -> PyResult<usize> {
        (self.0.estimate_hit(&hashes, max_tokens.0, &mut cursor.0)).or_raise()
    }

    fn any_unwritten(&self, block_ids: BlockIds) -> bool {
        self.0.any_unwritten(&block_ids.0)
    }

    #[getter]
    fn heeds_requests(&self) -> bool {
        self.0.heeds_requests()
    }

    fn enqueue(
        &mut self,
        request_id: &str,
        hashes: Hashes<'_>,
        length: Count,
        priority: i16,
    ) -> PyResult<()> {
        (self.0.enqueue(request_id, &hashes, length.0, priority)).or_raise()
    }

    fn dequeue(&mut self, request_id: &str) {
        self.0.dequeue(request_id);
    }

    // A request that runs

    fn __contains__(&self, request_id: &str) -> bool {
        self.0.contains(request_id)
    }

    fn split(&self, offer: StepArgument, prompt: PromptArgument, max_chunk: Count) -> usize {
        self.0.split(&offer.into(), &prompt.into(), max_chunk.0)
    }

    #[allow(clippy::too_many_arguments, reason = "the fields of an AllocRequest")]
    #[pyo3(signature = (
        request_id, hashes, step, prompt, *, num_reused, must_fit, headroom = Count(0),
        reserved = Count(0), unzeroed_groups = Vec::new(), skips_dedup = false, is_uncounted = false,
        adapter = None, is_stale = false
    ))]
    fn allocate<'py>(
        &mut self,
        request_id: &str,
        hashes: Hashes<'py>,
        step: StepArgument,
        prompt: PromptArgument,
        num_reused: Count,
        must_fit: bool,
        headroom: Count,
        reserved: Count,
        unzeroed_groups: Vec<usize>,
        skips_dedup: bool,
        is_uncounted: bool,
        adapter: Option<AdapterId>,
        is_stale: bool,
    ) -> PyResult<Option<Bound<'py, PyTuple>>> {
        let asked = AllocRequest {
            step: step.into(),
            prompt: prompt.into(),
            num_reused: num_reused.0,
            must_fit,
            headroom: headroom.0,
            reserved: reserved.0,
            unzeroed_groups: &unzeroed_groups,
            skips_dedup,
            is_uncounted,
            adapter,
            is_stale,
        };
        messages::new_blocks(hashes.py(), self.0.allocate(request_id, &asked, &hashes))
    }

    /// Advances, and then publishes as far as the step goes.
    fn advance<'py>(
        &mut self,
        request_id: &str,
        hashes: Hashes<'py>,
        step: StepArgument,
    ) -> PyResult<Option<Bound<'py, PyTuple>>> {
        let step = step.into();
        let new_blocks = messages::new_blocks(hashes.py(), self.0.advance(request_id, &step))?;
        if new_blocks.is_some() {
            self.publish(request_id, hashes, Count(step.end))?;
        }
        Ok(new_blocks)
    }

    fn blocks_to_finish(&self, request_id: &str, step: StepArgument) -> usize {
        self.0.blocks_to_finish(request_id, &step.into())
    }

    fn blocks<'py>(&self, py: Python<'py>, request_id: &str) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.blocks(request_id).or_raise()?)
    }

    fn trim(&mut self, request_id: &str, num_confirmed: Count) -> PyResult<()> {
        self.0.trim(request_id, num_confirmed.0).or_raise()
    }

    fn publish(&mut self, request_id: &str, hashes: Hashes<'_>, num_tokens: Count) -> PyResult<()> {
        self.0.publish(request_id, num_tokens.0, &hashes).or_raise()
    }

    fn force_withdraw(&mut self, request_id: &str, num_written: Count) -> PyResult<()> {
        self.0.force_withdraw(request_id, num_written.0).or_raise()
    }

    fn num_published(&self, request_id: &str) -> PyResult<usize> {
        self.0.num_published(request_id).or_raise()
    }

    fn is_published(&self, block_id: Count) -> PyResult<bool> {
        self.0.is_published(block_id.0).or_raise()
    }

    #[pyo3(signature = (request_id, num_confirmed, is_complete, hint = None))]
    fn defer_free(
        &mut self,
        request_id: &str,
        num_confirmed: Count,
        is_complete: bool,
        hint: Option<HintArgument>,
    ) -> PyResult<DeferredFree> {
        let ending = Ending {
            num_confirmed: num_confirmed.0,
            is_complete,
            session: hint.as_ref().and_then(|hint| hint.session),
            hint: hint.map(Into::into).unwrap_or_default(),
        };
        let deferred = self.0.defer_free(request_id, ending).or_raise()?;
        Ok(DeferredFree(Some(deferred)))
    }

    fn finish_free(&mut self, deferred: &mut DeferredFree) -> PyResult<()> {
        let twice = || InvalidArgumentError::new_err("these blocks are already freed");
        self.0.finish_free(deferred.0.take().ok_or_else(twice)?);
        Ok(())
    }

    // A step

    fn begin_step(&mut self) {
        self.0.begin_step();
    }

    fn expire_ttl_pins(&mut self, now: u64) {
        self.0.expire_ttl_pins(now);
    }

    #[getter]
    fn step_to_ack(&self) -> Option<u64> {
        self.0.step_to_ack().map(|step| step.0)
    }

    fn take_patches<'py>(
        &mut self,
        py: Python<'py>,
        continued: HashSet<String>,
    ) -> PyResult<Messages<'py>> {
        let patches = self.0.take_patches(|name| continued.contains(name));
        each(py, patches, messages::row_patch)
    }

    fn ack(&mut self, step_id: u64) {
        self.0.ack(StepId(step_id));
    }

    fn answer_at_once(&mut self, request_id: &str) -> PyResult<()> {
        self.0.answer_at_once(request_id).or_raise()
    }

    fn take_blocks_to_zero(&mut self) -> Vec<BlockId> {
        self.0.worker_ops().take_blocks_to_zero()
    }

    fn zero_from(&mut self, request_id: &str, position: Count) -> PyResult<()> {
        (self.0.worker_ops().zero_from(request_id, position.0)).or_raise()
    }

    /// Each copy is a source and a destination, as in vLLM's `KVCacheBlockCopy`.
    fn take_copies(&mut self) -> Option<(Vec<(BlockId, BlockId)>, DeferredFree)> {
        let (copies, deferred) = self.0.worker_ops().take_copies()?;
        let pairs = copies.iter().map(|it| (it.source, it.destination));
        Some((pairs.collect(), DeferredFree(Some(deferred))))
    }

    fn take_checkpoints<'py>(
        &mut self,
        py: Python<'py>,
    ) -> PyResult<Option<(Messages<'py>, DeferredFree)>> {
        let Some((checkpoints, deferred)) = self.0.worker_ops().take_checkpoints() else {
            return Ok(None);
        };
        let checkpoints = each(py, checkpoints, messages::checkpoint)?;
        Ok(Some((checkpoints, DeferredFree(Some(deferred)))))
    }

    // A connector

    fn enable_connector(&mut self) -> PyResult<()> {
        self.0.connector().enable().or_raise()
    }

    fn keep_lru_order(&mut self) {
        self.0.connector().keep_lru_order();
    }

    fn find(&mut self, hash: Hash, group: GroupId) -> PyResult<Option<BlockId>> {
        self.0.connector().find(&hash.0, group).or_raise()
    }

    fn block_hashes<'py>(
        &mut self,
        py: Python<'py>,
        block_id: Count,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let hashes = self.0.connector().block_hashes(block_id.0).or_raise()?;
        hashes.map(|it| messages::block_hashes(py, it)).transpose()
    }

    fn pin(&mut self, block_ids: BlockIds) -> PyResult<()> {
        self.0.connector().pin(&block_ids.0).or_raise()
    }

    fn unpin(&mut self, block_ids: BlockIds) -> PyResult<()> {
        self.0.connector().unpin(&block_ids.0).or_raise()
    }

    fn take_saved_states<'py>(
        &mut self,
        py: Python<'py>,
    ) -> PyResult<Vec<(&str, Bound<'py, PyAny>)>> {
        let saved = self.0.connector().take_saved_states().into_iter();
        (saved.map(|(request, it)| Ok((request, messages::saved_state(py, it)?)))).collect()
    }

    fn last_states<'py>(
        &mut self,
        py: Python<'py>,
        request_id: &str,
        position: Count,
    ) -> PyResult<Messages<'py>> {
        let states = self.0.connector().last_states(request_id, position.0);
        each(py, states.or_raise()?, messages::saved_state)
    }

    fn last_prefill_state(&self, length: Count) -> usize {
        self.0.layout().last_prefill_state(length.0)
    }

    // Elastic memory

    fn enable_elastic(&mut self, extent_size: Count, min_extents: Count) -> PyResult<()> {
        self.0.elastic().set_min(min_extents.0);
        self.0.elastic().enable(extent_size.0).or_raise()
    }

    fn enable_moves(&mut self, can_patch_rows: bool) {
        let movable = if can_patch_rows {
            Movable::All
        } else {
            Movable::Cached
        };
        self.0.elastic().set_movable(movable);
    }

    fn disable_moves(&mut self) {
        self.0.elastic().set_movable(Movable::Nothing);
    }

    fn set_being_copied(&mut self, block_ids: Vec<BlockId>) {
        self.0.connector().set_being_copied(block_ids);
    }

    #[getter]
    fn has_moves(&mut self) -> bool {
        self.0.elastic().has_work()
    }

    #[getter]
    fn shortfall(&self) -> usize {
        self.0.shortfall()
    }

    #[getter]
    fn num_mapped_extents(&mut self) -> usize {
        self.0.elastic().num_mapped()
    }

    #[getter]
    fn num_leaving_extents(&mut self) -> usize {
        self.0.elastic().num_leaving()
    }

    fn grow<'py>(&mut self, py: Python<'py>, num_extents: Count) -> PyResult<Messages<'py>> {
        each(py, self.0.elastic().grow(num_extents.0), messages::command)
    }

    fn shrink_to(&mut self, num_extents: Count) {
        self.0.elastic().shrink_to(num_extents.0);
    }

    fn trim_to(&mut self, num_extents: Count) {
        self.0.elastic().trim_to(num_extents.0);
    }

    fn take_unmaps<'py>(&mut self, py: Python<'py>, is_idle: bool) -> PyResult<Messages<'py>> {
        each(py, self.0.elastic().take_unmaps(is_idle), messages::command)
    }

    fn complete(&mut self, number: u64, has_succeeded: bool) -> PyResult<()> {
        self.0.elastic().complete(number, has_succeeded).or_raise()
    }
}
