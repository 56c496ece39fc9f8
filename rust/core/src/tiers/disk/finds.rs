//! Finds, which ask the disk for the blocks that a waiting request lacks in memory.
//!
//! A find is made only if the prefill at stake is worth a fetch's delay. Its answer is a guess,
//! since any engine can evict a block before it is [read](super::reads).

use std::mem;

use super::fetches::{Place, Stage, key_at};
use super::jobs::{DiskJob, DiskOutcome, Purpose};
use super::state::Disk;
use crate::admission::Seconds;

/// A request waits for a find for the time of the prefill at stake, but within these bounds.
const FIND_SECONDS: (Seconds, Seconds) = (0.25, 2.0);

impl Disk<'_> {
    /// The finds that are due. They need no worker and no step, and requests wait for them.
    pub fn take_finds(&mut self, now: Seconds) -> Vec<DiskJob> {
        self.state.jobs.now = now;
        let numbers = mem::take(&mut self.state.fetches.to_find).into_iter();
        numbers
            .filter_map(|number| self.start_find(number))
            .collect()
    }

    fn start_find(&mut self, number: u64) -> Option<DiskJob> {
        let (layout, pool, now) = (self.tiers.layout, &*self.tiers.pool, self.state.jobs.now);
        let (is_stalled, least_gain) = (self.is_stalled(), self.least_gain());
        (self.state.fetches.stage(number)).filter(|&stage| stage == Stage::ToFind)?;
        let fetch = self.state.fetches.set_stage(number, Stage::Idle);
        let (path, end) = {
            let max_tokens = fetch.wanted.max_tokens;
            (fetch.path(layout, pool, max_tokens), max_tokens)
        };
        (fetch.builds_on, fetch.num_finds) = (path.hit_length(), fetch.num_finds.saturating_add(1));
        let at_stake = self.cost.of(fetch.builds_on, layout.align_down(end));
        if is_stalled || at_stake <= least_gain {
            return None;
        }
        let places = path.lacked(fetch.builds_on, end);
        let keys = places
            .iter()
            .map(|&place| key_at(layout, &fetch.hashes, place));
        let (keys, request, adapter) =
            (keys.collect(), fetch.request.clone(), fetch.wanted.adapter);
        let purpose = Purpose::Find(number, places);
        let job = self.state.jobs.start(purpose, now + FIND_SECONDS.1, keys);
        let stage = Stage::Finding {
            job: job.number,
            waits_until: now + at_stake.clamp(FIND_SECONDS.0, FIND_SECONDS.1),
        };
        self.state.fetches.set_stage(number, stage);
        Some(DiskJob {
            request: Some(request),
            adapter,
            ..job
        })
    }

    pub(super) fn end_find(
        &mut self,
        job: u64,
        number: u64,
        places: Vec<Place>,
        outcomes: &[DiskOutcome],
    ) {
        let stage = self.state.fetches.stage(number);
        if !matches!(stage, Some(Stage::Finding { job: awaited, .. }) if awaited == job) {
            return;
        }
        let answers = places.into_iter().zip(outcomes);
        let present = answers.filter(|(_, outcome)| **outcome == DiskOutcome::Present);
        let fetch = self.state.fetches.set_stage(number, Stage::Idle);
        fetch.found = present.map(|(place, _)| place).collect();
        if !fetch.found.is_empty() {
            self.review(number);
        }
    }
}
