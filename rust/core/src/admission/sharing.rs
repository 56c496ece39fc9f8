//! Lets short prefills share a step with a long one that is running.
//!
//! vLLM gives a running prefill all the tokens that it can use, so nothing starts until it ends.
//! Here it gives up as many as the short requests need, and at most a quarter of the step.
//!
//! For example, a step has 8,192 tokens, and a prefill has 100,000 to go. A request comes that has
//! all but 40 tokens cached. The prefill's next chunk is 8,152 tokens, and both are in that step.

use super::state::Admission;

/// Short prefills get at most this part of a step, so they slow a long one by at most a third.
const SHARE_DIVISOR: usize = 4;

impl Admission<'_> {
    /// The longest chunk that leaves room for the decodes and the short prefills, if the running
    /// `prefills` would take it all. Each comes with the tokens that it has yet to compute. The
    /// step has a `budget` of tokens for prefills, and `num_slots` more requests may run.
    ///
    /// For the rest of such a step, [`Admission::choose`] names only the requests that share it.
    pub fn share_step(
        &mut self,
        prefills: &[(String, usize)],
        budget: usize,
        max_chunk: usize,
        num_slots: usize,
        may_hold: bool,
    ) -> Option<usize> {
        let quota = budget / SHARE_DIVISOR;
        let (long, short): (Vec<_>, Vec<_>) = prefills.iter().partition(|&&(_, left)| left > quota);
        let wanted = prefills.iter().map(|&(_, left)| left.min(max_chunk));
        if long.is_empty() || wanted.sum::<usize>() <= budget {
            return None;
        }
        let mut num_shared = quota.min(short.iter().map(|(_, left)| left).sum());
        let mut sharers = Vec::new();
        if let Some(priority) = self.priority_to_share(&long) {
            // vLLM would count as free the blocks that the running prefills have yet to take.
            let promised = prefills
                .iter()
                .map(|&(_, left)| self.layout.blocks_for(left) + 1);
            let mut num_free = (self.pool.blocks().usage().free()).saturating_sub(promised.sum());
            for place in self
                .candidates(may_hold)
                .into_iter()
                .take_while(|place| place.0 <= priority)
            {
                let waiter = &self.state.queue.waiters[&place];
                let (num_tokens, num_blocks) =
                    (waiter.num_to_compute(), waiter.num_blocks(self.layout));
                let fits = num_shared + num_tokens <= quota && num_blocks <= num_free;
                if fits && sharers.len() < num_slots {
                    (num_shared, num_free) = (num_shared + num_tokens, num_free - num_blocks);
                    sharers.push(place);
                } else if self.state.is_due(waiter) {
                    break;
                }
            }
        }
        self.state.sharers = Some(sharers);
        Some(((budget - num_shared) / long.len()).min(max_chunk))
    }

    /// The least urgent priority that may slow these prefills down. None may slow a retry.
    fn priority_to_share(&self, prefills: &[&(String, usize)]) -> Option<i64> {
        let mut priority = i64::MAX;
        for running in prefills.iter().filter_map(|(name, _)| self.running(name)) {
            if running.is_retry {
                return None;
            }
            priority = priority.min(running.arrival.priority);
        }
        Some(priority)
    }
}
