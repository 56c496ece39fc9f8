//! Prefixes that waiting requests share with a prefill, so that each is computed only once.

use super::choice::NUM_CONSIDERED;
use super::queue::Waiter;
use super::state::Admission;
use crate::chain::BlockHash;

/// The fewest tokens that are worth waiting for, and keeping a checkpoint for.
const MIN_SHARED_TOKENS: usize = 64;

impl Admission<'_> {
    /// The position at which most is saved by a checkpoint for the waiting requests that branch off
    /// this one, past its hit. It is 0 if none does.
    pub fn junction(&self, name: &str, hit: usize) -> usize {
        let Some(own) = self.state.queue.get(name) else {
            return 0;
        };
        let others = self.state.queue.waiters.values().take(NUM_CONSIDERED);
        let ends = others.map(|other| self.num_common(&own.hashes, &other.hashes));
        let ends = ends.map(|end| self.layout.align_down(end));
        let useful = hit + MIN_SHARED_TOKENS..self.layout.longest_reusable(own.arrival.length);
        let mut ends: Vec<_> = ends.filter(|end| useful.contains(end)).collect();
        ends.sort_unstable_by(|a, b| b.cmp(a));
        let savings = ends
            .into_iter()
            .zip(1..)
            .map(|(end, count)| (count * (end - hit), end));
        savings.max().map_or(0, |(_, end)| end)
    }

    /// Whether a running prefill is about to publish more of a request's prefix.
    pub(super) fn is_being_computed(&self, waiter: &Waiter) -> bool {
        let wanted = (waiter.cached + MIN_SHARED_TOKENS).next_multiple_of(self.layout.alignment);
        let index = self.layout.depth_of(wanted) - 1;
        let hash = waiter
            .hashes
            .get(index)
            .filter(|_| wanted < waiter.arrival.length);
        hash.is_some()
            && self.state.prefills.iter().any(|prefill| {
                // A request that waits for a connector's load publishes nothing, maybe for ever.
                let num_published = self.tables[prefill.table].num_published;
                prefill.hashes.get(index) == hash
                    && (prefill.hit + 1..wanted).contains(&num_published)
            })
    }

    /// The tokens that two requests share. Each hash covers all before it, so this can bisect.
    fn num_common(&self, one: &[BlockHash], other: &[BlockHash]) -> usize {
        let (mut low, mut high) = (0, one.len().min(other.len()));
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if one[middle] == other[middle] {
                (middle + 1, high)
            } else {
                (low, middle)
            };
        }
        low * self.layout.settings.hash_block_size
    }
}
