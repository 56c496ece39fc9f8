//! Tasks, and how often a conversation goes back to the start of one.
//!
//! A *task* is a prompt and the turns after it that each repeat the answer before, as an agent's
//! tool calls do. Many chat templates strip those answers' reasoning once the user speaks again.
//! The next prompt then shares only the task's first prompt, and is a *rewind*.
//!
//! For example, a user's message ends at 20,000 tokens, and eight tool calls take the conversation
//! to 30,000. The next task matches up to 20,000, less the marker that opened the reasoning. One
//! turn in nine is then a rewind.

/// The presumed share of rewinds, and the number of turns that the learned share is a mean of.
const PRIOR_RATE: f32 = 1.0 / 8.0;
const MEMORY: f32 = 128.0;

/// A moving mean of how often a turn after a task's second is a rewind.
pub struct Rewinds {
    pub rate: f32,
}

impl Default for Rewinds {
    fn default() -> Self {
        Self { rate: PRIOR_RATE }
    }
}

impl Rewinds {
    /// Counts a request that matches `reached` hashes of an earlier prompt of `end`. A rewind may
    /// differ from the task's first prompt by `tail` hashes.
    pub fn observe(&mut self, task_start: usize, end: usize, reached: usize, tail: usize) {
        if task_start < end {
            let is_rewind = reached < end && reached.abs_diff(task_start) <= tail;
            self.rate += (f32::from(is_rewind) - self.rate) / MEMORY;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rate after many requests that match this much of a prompt of 90 hashes.
    fn rate(task_start: usize, reached: usize) -> f32 {
        let mut rewinds = Rewinds::default();
        (0..1_000).for_each(|_| rewinds.observe(task_start, 90, reached, 2));
        rewinds.rate
    }

    #[test]
    fn only_a_return_to_the_start_of_a_longer_task_is_a_rewind() {
        assert!(rate(50, 49) > 0.99);
        assert!(rate(50, 90) < 0.01 && rate(50, 70) < 0.01 && rate(50, 10) < 0.01);
        assert_eq!(rate(90, 89), PRIOR_RATE);
    }
}
