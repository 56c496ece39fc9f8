//! What the engine tells the cache about a request. All positions count tokens from its first.

/// One request's part in one step of the engine.
#[derive(Debug, Default, Clone, Copy)]
pub struct Step {
    /// The position at which the step starts.
    pub start: usize,
    /// The position at which it ends, drafts included.
    pub end: usize,
    /// The number of tokens that need a slot. A drafter writes past `end`.
    pub num_slots: usize,
    /// The number of tokens whose steps have finished: those computed, less those in flight.
    pub num_confirmed: usize,
    /// The length of the request's prompt and its output so far.
    pub length: usize,
}

impl Step {
    /// A step that computes all of a request of `length` tokens from `start` on.
    pub fn prefill(start: usize, length: usize) -> Self {
        Self {
            start,
            end: length,
            num_slots: length,
            num_confirmed: start,
            length,
        }
    }

    /// Whether it computes only the request's last token and drafts.
    pub(crate) fn is_decode(&self) -> bool {
        self.start + 1 >= self.length
    }
}

/// The facts about a request that stay the same from its start to its free.
#[derive(Debug, Default, Clone, Copy)]
pub struct Prompt {
    /// The prompt's length.
    pub num_tokens: usize,
    /// The [`Hit::junction`](crate::Hit::junction) of its lookup.
    pub junction: usize,
    /// The length of the input that cross attention reads.
    pub num_encoder_tokens: usize,
}

/// The position at which the prefill of a request of `length` tokens ends. After a preemption it
/// takes in the output as well, all but the last token, which is an ordinary decode.
pub fn prefill_end(num_prompt_tokens: usize, length: usize) -> usize {
    num_prompt_tokens.max(length.saturating_sub(1))
}

pub fn floor_to(position: usize, unit: usize) -> usize {
    position - position % unit
}
