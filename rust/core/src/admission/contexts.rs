//! Paused contexts: the large prompts that have just been answered, and may soon come back longer.
//!
//! A context is *expected* for three times the time that it would take to compute again. That is
//! the rule of ski rental: waiting longer for it would cost more than losing it. Holding requests
//! back for expected contexts pays only if many do come back in that time, and are being evicted.
//!
//! For example, an agent's 90,000 tokens take 30 seconds to compute, and its tool call takes 5, so
//! it is back in time. A chat's 12,000 tokens take 2 seconds, and its user takes minutes.

use std::collections::VecDeque;

use super::Seconds;
use crate::chain::BlockHash;
use crate::error::Result;
use crate::ids::NodeId;
use crate::index::PrefixTree;
use crate::saved::{Reader, Writer};

/// The most contexts that are remembered. A prompt is one if that many would not fit in the pool.
pub const MAX_CONTEXTS: usize = 256;
/// The least share of contexts that must come back while they are expected.
const MIN_RETURN_RATE: f64 = 0.4;
/// The number of contexts that the rate is a mean of.
const MEMORY: f64 = 16.0;
/// The number of timely returns for which one eviction counts as thrashing.
const THRASH_RETURNS: u32 = 64;

pub struct Context {
    /// The prefix by which its next turn is known: that hash's number, the hash and its node.
    pub index: usize,
    pub hash: BlockHash,
    pub node: NodeId,
    /// The blocks of its full attention, without a start that many prompts share.
    pub num_blocks: usize,
    pub num_tokens: usize,
    pub priority: i64,
    pub cost: Seconds,
    pub expected_until: Seconds,
}

#[derive(Default)]
pub struct Contexts {
    expected: VecDeque<Context>,
    return_rate: f64,
    thrashing_for: u32,
}

impl Contexts {
    pub fn add(&mut self, context: Context) {
        if self.expected.len() == MAX_CONTEXTS {
            self.expected.pop_front();
            self.count(false);
        }
        self.expected.push_back(context);
    }

    /// Ends the pause of the context that a prompt continues, and returns the length of that in
    /// hashes, if there is one.
    pub fn on_arrival(
        &mut self,
        hashes: &[BlockHash],
        now: Seconds,
        is_engine_busy: bool,
    ) -> Option<usize> {
        self.expire(now);
        let is_continued = |it: &Context| hashes.get(it.index) == Some(&it.hash);
        let context = self
            .expected
            .remove(self.expected.iter().rposition(is_continued)?)?;
        // A client that waits for each answer would not have come back while a request was held.
        if is_engine_busy {
            self.count(true);
        }
        Some(context.index + 1)
    }

    /// Records whether a context that came back in time was still cached when it started.
    pub fn on_return(&mut self, was_cached: bool) {
        self.thrashing_for = if was_cached {
            self.thrashing_for.saturating_sub(1)
        } else {
            THRASH_RETURNS
        };
    }

    /// Gives up on the contexts that are overdue.
    pub fn expire(&mut self, now: Seconds) {
        let before = self.expected.len();
        self.expected.retain(|it| now < it.expected_until);
        (self.expected.len()..before).for_each(|_| self.count(false));
    }

    pub fn do_holds_pay(&self) -> bool {
        self.thrashing_for > 0 && self.return_rate >= MIN_RETURN_RATE
    }

    /// The expected contexts that are still cached, and at least as urgent as `priority`.
    pub fn worth_keeping(
        &self,
        tree: &PrefixTree,
        priority: i64,
    ) -> impl Iterator<Item = &Context> {
        let expected = self.expected.iter();
        expected.filter(move |it| it.priority <= priority && tree.is_live_with(it.node, &it.hash))
    }

    pub fn save(&self, writer: &mut Writer) {
        writer.put(self.return_rate);
        writer.put(self.thrashing_for);
    }

    pub fn read(reader: &mut Reader<'_>) -> Result<Self> {
        Ok(Self {
            return_rate: reader.get(0.0..=1.0)?,
            thrashing_for: reader.get(0..=THRASH_RETURNS)?,
            ..Self::default()
        })
    }

    fn count(&mut self, has_returned: bool) {
        self.return_rate += (f64::from(has_returned) - self.return_rate) / MEMORY;
    }
}
