//! When a waiting request is *due*, so that it goes before those that came later.
//!
//! A request's *turn* comes when it would have been the oldest in vLLM's own order: once the
//! requests that have passed it had as much to compute as those that are still ahead of it. With
//! no fixed `max_wait`, it is then passed only for a part of what it has cost so far:
//!
//! ```text
//! due = turn + WAIT_SHARE * (turn - arrival) + PREFILL_SHARE * seconds of its own prefill
//! ```
//!
//! For example, a prompt of 10 seconds finds the queue empty and all the slots taken. Short ones
//! pass it for 5 seconds. Had it waited 40 seconds for its turn, they would pass it for 25.

use super::Seconds;
use super::queue::Waiter;
use super::state::AdmissionState;

/// The parts of its wait for its turn, and of its own prefill, for which a request may be passed.
const WAIT_SHARE: f64 = 0.5;
const PREFILL_SHARE: f64 = 0.5;

impl AdmissionState {
    /// Whether a request goes before all that came later, unless it is held.
    pub(super) fn is_due(&self, waiter: &Waiter) -> bool {
        let due = match (self.settings.max_wait, waiter.turn) {
            (Some(max_wait), _) => waiter.arrival.time + max_wait,
            (None, Some(turn)) => {
                let own = self
                    .cost
                    .of(waiter.hit, waiter.hit + waiter.num_to_compute());
                turn + WAIT_SHARE * (turn - waiter.arrival.time) + PREFILL_SHARE * own
            }
            (None, None) => Seconds::INFINITY,
        };
        waiter.is_retry || waiter.arrival.has_run || self.now > due
    }
}
