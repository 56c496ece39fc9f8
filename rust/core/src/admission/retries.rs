//! Retries: the requests whose earlier attempt timed out before its first token.
//!
//! A client does not say that it retries. But it sends the same prompt again, so the engine
//! remembers each prompt that was aborted after a real wait. An abort that comes at once is not
//! remembered, or any client could skip the queue by sending each request twice.

use std::collections::VecDeque;

use super::Seconds;
use crate::chain::BlockHash;

/// The shortest wait that counts as a time-out.
const MIN_TIME_OUT: Seconds = 2.0;
/// How long a retry is expected for. Clients back off for seconds, or a minute or two.
const MAX_BACK_OFF: Seconds = 300.0;
/// The most time-outs that are remembered.
const MAX_TIME_OUTS: usize = 4096;

/// What tells one prompt from another: its length, and its last hash if it has any.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PromptKey(pub usize, pub Option<BlockHash>);

/// The prompts that have timed out, each with the time at which it did, from the oldest.
#[derive(Default)]
pub struct TimeOuts(VecDeque<(PromptKey, Seconds)>);

impl TimeOuts {
    /// Records that a request which has had no token yet is aborted.
    pub fn on_abort(&mut self, prompt: PromptKey, arrival: Seconds, now: Seconds) {
        if now - arrival < MIN_TIME_OUT {
            return;
        }
        if self.0.len() == MAX_TIME_OUTS {
            self.0.pop_front();
        }
        self.0.push_back((prompt, now));
    }

    /// Whether a prompt that arrives is a retry. One time-out makes only one.
    pub fn take(&mut self, prompt: PromptKey, now: Seconds) -> bool {
        while (self.0.front()).is_some_and(|&(_, time)| now - time > MAX_BACK_OFF) {
            self.0.pop_front();
        }
        let index = self.0.iter().position(|&(key, _)| key == prompt);
        index.and_then(|index| self.0.remove(index)).is_some()
    }
}
