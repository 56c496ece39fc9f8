//! Kinds of prefix that tend to be reused alike. How they are reused is learned, not stated here.

const NUM_TURNS: u8 = 6;
const NUM_SIZES: u8 = 5;
const NUM_USES: u8 = 6;
const FIRST_SHARED: u8 = NUM_TURNS * NUM_SIZES;

/// What a stretch of a request's tokens was to that request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class(u8);

impl Class {
    /// Generated tokens.
    pub const ANSWER: Self = Self(FIRST_SHARED + NUM_USES);

    /// A prompt's own part: `num_turns` earlier prompts led up to it, and it added `num_added`
    /// tokens to them.
    pub fn own(num_turns: u8, num_added: usize) -> Self {
        let turns = match num_turns {
            0 => 0,
            _ => 1 + num_turns.min(128).next_power_of_two().ilog2() as u8,
        };
        let size = (num_added / 256).max(1).ilog2().div_ceil(2) as u8;
        Self(turns.min(NUM_TURNS - 1) * NUM_SIZES + size.min(NUM_SIZES - 1))
    }

    /// A start that different prompts have in common, and that `num_uses` requests used before.
    pub fn shared(num_uses: u8) -> Self {
        Self(FIRST_SHARED + (num_uses.max(1).ilog2() as u8).min(NUM_USES - 1))
    }

    pub fn is_shared(self) -> bool {
        (FIRST_SHARED..Self::ANSWER.0).contains(&self.0)
    }
}
