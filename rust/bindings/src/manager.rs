//! The cache as vLLM's scheduler drives it: several groups, and one crossing for a request's step.

use std::collections::HashSet;

use kvtide_core::{BlockId, Cache, Demand, Detached, Hint, Moment, Remap};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};

use crate::arguments::{BlockIds, Count, Hash, Hashes};
use crate::errors::{InvalidArgumentError, OrRaise};
use crate::layout::LayoutArgument;
use crate::tuples::{
    ChangeResult, CheckpointResult, LabelResult, PromptArgument, RemapResult, StateResult,
    StepArgument, change, grant, label, prompt, state, step, tuples,
};

/// Private to `kvtide`. Each method is the core's of the same name.
#[pyclass(module = "kvtide._native")]
pub struct Manager(Cache);

/// Blocks that stay held until `Manager.release`.
#[pyclass(module = "kvtide._native")]
pub struct DetachedBlocks(Option<Detached>);

/// What `Manager.estimate_hit` remembers of one request.
#[pyclass(module = "kvtide._native")]
pub struct Bookmark(kvtide_core::Bookmark);

#[pymethods]
impl Bookmark {
    #[new]
    fn new() -> Self {
        Self(kvtide_core::Bookmark::default())
    }
}

#[pymethods]
impl Manager {
    #[new]
    fn new(layout: LayoutArgument) -> PyResult<Self> {
        layout.build().map(Self)
    }

    #[getter]
    fn num_available(&self) -> usize {
        self.0.num_available()
    }

    #[getter]
    fn num_held(&self) -> usize {
        self.0.num_held()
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
    fn missed_tokens<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let misses = self.0.misses();
        let by_cause = [
            ("never_seen", misses.never_seen),
            ("evicted", misses.evicted),
            ("state_missing", misses.state_missing),
            ("given_away", misses.given_away),
            ("unaligned_tail", misses.unaligned_tail),
        ];
        by_cause.into_py_dict(py)
    }

    /// The hit's blocks, its length in tokens, and its junction.
    fn lookup<'py>(
        &self,
        py: Python<'py>,
        hashes: Hashes<'_>,
        max_tokens: Count,
        length: Count,
    ) -> PyResult<(Bound<'py, PyTuple>, usize, usize)> {
        let hit = self.0.lookup(&hashes, max_tokens.0, length.0).or_raise()?;
        Ok((PyTuple::new(py, hit.blocks)?, hit.num_tokens, hit.junction))
    }

    fn estimate_hit(
        &self,
        hashes: Hashes<'_>,
        max_tokens: Count,
        last: &mut Bookmark,
    ) -> PyResult<usize> {
        self.0
            .estimate_hit(&hashes, max_tokens.0, &mut last.0)
            .or_raise()
    }

    fn expect(
        &mut self,
        request_id: &str,
        hashes: Hashes<'_>,
        length: Count,
        priority: i16,
    ) -> PyResult<()> {
        self.0
            .expect(request_id, &hashes, length.0, priority)
            .or_raise()
    }

    fn dismiss(&mut self, request_id: &str) {
        self.0.dismiss(request_id);
    }

    fn hint(
        &mut self,
        request_id: &str,
        priority: i16,
        keep_until: Option<u64>,
        releases: bool,
        num_tokens: Option<Count>,
    ) -> PyResult<()> {
        let hint = Hint {
            priority,
            keep_until,
            releases,
            num_tokens: num_tokens.map(|count| count.0),
        };
        self.0.hint(request_id, hint).or_raise()
    }

    fn expire(&mut self, now: u64) {
        self.0.expire(now);
    }

    fn split(&self, offer: StepArgument, prompt: PromptArgument, max_chunk: Count) -> usize {
        self.0
            .split(&step(offer), &self::prompt(prompt), max_chunk.0)
    }

    fn begin_step(&mut self) {
        self.0.begin_step();
    }

    #[getter]
    fn moment_to_answer(&self) -> Option<u64> {
        self.0.moment_to_answer().map(|moment| moment.0)
    }

    fn merge_in_step(&mut self, request_ids: HashSet<String>) -> Vec<RemapResult> {
        let remaps = self.0.merge_in_step(|name| request_ids.contains(name));
        let tuple = |(name, it): (_, Remap)| (name, it.group, it.column, it.blocks);
        remaps.into_iter().map(tuple).collect()
    }

    fn end_step(&mut self, moment: u64) {
        self.0.end_step(Moment(moment));
    }

    #[allow(clippy::too_many_arguments, reason = "the fields of a demand")]
    #[pyo3(signature = (
        request_id, hashes, step, prompt, num_reused, must_fit, headroom, reserved,
        unzeroed_groups, keeps_own_blocks, is_uncounted = false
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
        keeps_own_blocks: bool,
        is_uncounted: bool,
    ) -> PyResult<Option<Bound<'py, PyTuple>>> {
        let demand = Demand {
            step: self::step(step),
            prompt: self::prompt(prompt),
            num_reused: num_reused.0,
            must_fit,
            headroom: headroom.0,
            reserved: reserved.0,
            unzeroed_groups: &unzeroed_groups,
            keeps_own_blocks,
            is_uncounted,
        };
        grant(hashes.py(), self.0.allocate(request_id, &demand, &hashes))
    }

    /// Advances, and then publishes as far as the step goes.
    fn advance<'py>(
        &mut self,
        request_id: &str,
        hashes: Hashes<'py>,
        step: StepArgument,
    ) -> PyResult<Option<Bound<'py, PyTuple>>> {
        let step = self::step(step);
        let granted = grant(hashes.py(), self.0.advance(request_id, &step))?;
        if granted.is_some() {
            self.publish(request_id, hashes, Count(step.end))?;
        }
        Ok(granted)
    }

    fn blocks_to_finish(&self, request_id: &str, step: StepArgument) -> usize {
        self.0.blocks_to_finish(request_id, &self::step(step))
    }

    fn trim(&mut self, request_id: &str, num_settled: Count) -> PyResult<()> {
        self.0.trim(request_id, num_settled.0).or_raise()
    }

    fn publish(
        &mut self,
        request_id: &str,
        hashes: Hashes<'_>,
        num_written: Count,
    ) -> PyResult<()> {
        self.0
            .publish(request_id, num_written.0, &hashes)
            .or_raise()
    }

    fn force_withdraw(&mut self, request_id: &str, num_written: Count) -> PyResult<()> {
        self.0.force_withdraw(request_id, num_written.0).or_raise()
    }

    fn blocks<'py>(&self, py: Python<'py>, request_id: &str) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.blocks(request_id).or_raise()?)
    }

    fn num_published(&self, request_id: &str) -> PyResult<usize> {
        self.0.num_published(request_id).or_raise()
    }

    fn is_published(&self, block_id: Count) -> PyResult<bool> {
        self.0.is_published(block_id.0).or_raise()
    }

    fn take_blocks_to_zero(&mut self) -> Vec<BlockId> {
        self.0.take_blocks_to_zero()
    }

    fn zero_from(&mut self, request_id: &str, position: Count) -> PyResult<()> {
        self.0.zero_from(request_id, position.0).or_raise()
    }

    fn take_copies(&mut self) -> Option<(Vec<(BlockId, BlockId)>, DetachedBlocks)> {
        let copies = self.0.take_copies()?;
        Some((copies.pairs, DetachedBlocks(Some(copies.hold))))
    }

    fn take_checkpoints(&mut self) -> Option<(Vec<CheckpointResult>, DetachedBlocks)> {
        let checkpoints = self.0.take_checkpoints()?;
        Some((checkpoints.orders, DetachedBlocks(Some(checkpoints.hold))))
    }

    fn any_unwritten(&self, block_ids: BlockIds) -> bool {
        self.0.any_unwritten(&block_ids.0)
    }

    /// Concludes, and then detaches.
    fn detach(
        &mut self,
        request_id: &str,
        num_settled: Count,
        is_complete: bool,
    ) -> PyResult<DetachedBlocks> {
        (self.0.conclude(request_id, num_settled.0, is_complete)).or_raise()?;
        Ok(DetachedBlocks(Some(self.0.detach(request_id).or_raise()?)))
    }

    fn release(&mut self, blocks: &mut DetachedBlocks) -> PyResult<()> {
        let twice = || InvalidArgumentError::new_err("these blocks are already released");
        self.0.release(blocks.0.take().ok_or_else(twice)?);
        Ok(())
    }

    fn evict(&mut self, block_ids: BlockIds) -> PyResult<()> {
        self.0.evict(&block_ids.0).or_raise()
    }

    fn reset(&mut self) -> PyResult<()> {
        self.0.reset().or_raise()
    }

    fn record_changes(&mut self) {
        self.0.record_changes();
    }

    fn take_changes(&mut self) -> Vec<ChangeResult> {
        self.0.take_changes().into_iter().map(change).collect()
    }

    fn serve_connector(&mut self) -> PyResult<()> {
        self.0.serve_connector().or_raise()
    }

    fn find(&self, hash: Hash, group: u16) -> PyResult<Option<BlockId>> {
        self.0.find(&hash.0, group).or_raise()
    }

    fn label(&self, block_id: Count) -> PyResult<Option<LabelResult>> {
        Ok(self.0.label(block_id.0).or_raise()?.map(label))
    }

    fn lend(&mut self, block_ids: BlockIds) -> PyResult<()> {
        self.0.lend(&block_ids.0).or_raise()
    }

    fn take_back(&mut self, block_ids: BlockIds) -> PyResult<()> {
        self.0.take_back(&block_ids.0).or_raise()
    }

    fn take_saved_states(&mut self) -> Vec<(&str, StateResult)> {
        let saved = self.0.take_saved_states().into_iter();
        saved.map(|(name, it)| (name, state(it))).collect()
    }

    fn last_states(&self, request_id: &str, position: Count) -> PyResult<Vec<StateResult>> {
        let states = self.0.last_states(request_id, position.0).or_raise()?;
        Ok(states.into_iter().map(state).collect())
    }

    fn last_prefill_state(&self, length: Count) -> usize {
        self.0.last_prefill_state(length.0)
    }

    fn make_elastic(&mut self, extent_size: Count) -> PyResult<()> {
        self.0.make_elastic(extent_size.0).or_raise()
    }

    fn blocks_to_serve(&self, length: Count) -> usize {
        self.0.layout().blocks_to_serve(length.0)
    }

    #[getter]
    fn num_blank(&self) -> usize {
        self.0.num_blank()
    }

    #[getter]
    fn num_lacking(&self) -> usize {
        self.0.num_lacking()
    }

    #[getter]
    fn num_open_extents(&self) -> usize {
        self.0.num_open_extents()
    }

    #[getter]
    fn num_leaving_extents(&self) -> usize {
        self.0.num_leaving_extents()
    }

    fn open_extents(&mut self, count: Count) -> Vec<(u64, usize, bool)> {
        tuples(self.0.open_extents(count.0))
    }

    fn keep_extents(&mut self, count: Count) {
        self.0.keep_extents(count.0);
    }

    fn tidy_extents(&mut self, count: Count) {
        self.0.tidy_extents(count.0);
    }

    fn take_unmaps(&mut self, is_idle: bool) -> Vec<(u64, usize, bool)> {
        tuples(self.0.take_unmaps(is_idle))
    }

    fn complete(&mut self, number: u64, has_succeeded: bool) -> PyResult<()> {
        self.0.complete(number, has_succeeded).or_raise()
    }

    fn check_integrity(&self) -> PyResult<()> {
        self.0.check_integrity().or_raise()
    }

    fn __contains__(&self, request_id: &str) -> bool {
        self.0.contains(request_id)
    }
}
