//! Kinds of prefix that tend to be reused alike. How they are reused is learned, not stated here.

const NUM_SIZES: u8 = 5;
const NUM_PACES: u8 = 16;
const NUM_USES: u8 = 6;
const FIRST_PACED: u8 = 2 * NUM_SIZES;
const FIRST_SHARED: u8 = FIRST_PACED + NUM_PACES;

/// What a stretch of a request's tokens was to that request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class(u8);

impl Class {
    /// Generated tokens.
    pub const ANSWER: Self = Self(FIRST_SHARED + NUM_USES);
    /// What a later request left aside when it took the start.
    pub const LEFTOVER: Self = Self(Self::ANSWER.0 + 1);
    /// A new prompt, in an unusually long row of them.
    pub const BURST: Self = Self(Self::LEFTOVER.0 + 1);
    pub const COUNT: usize = Self::BURST.0 as usize + 1;

    /// A prompt's own part, after `num_turns` earlier prompts that led up to it.
    ///
    /// The first two are told apart by how many tokens they added. After them the conversation
    /// has shown its `pace`: the mean base-2 logarithm of its latest pauses.
    pub fn own(num_turns: u8, num_added: usize, pace: f32) -> Self {
        let size = (num_added / 256).max(1).ilog2().div_ceil(2) as u8;
        match num_turns {
            0 | 1 => Self(num_turns * NUM_SIZES + size.min(NUM_SIZES - 1)),
            _ => Self(FIRST_PACED + (pace as u8).min(NUM_PACES - 1)),
        }
    }

    /// A start that different prompts have in common, and that `num_uses` requests used before.
    pub fn shared(num_uses: u8) -> Self {
        Self(FIRST_SHARED + (num_uses.max(1).ilog2() as u8).min(NUM_USES - 1))
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u8).map(Self)
    }

    pub fn is_own(self) -> bool {
        self.0 < FIRST_SHARED || self == Self::BURST
    }

    pub fn is_shared(self) -> bool {
        (FIRST_SHARED..Self::ANSWER.0).contains(&self.0)
    }

    /// How much likelier than others it is to be reused, until it has evidence of its own. `trust`
    /// falls from 1 to 0 as all classes gain theirs, but a burst is always a surprise.
    pub fn presumed_odds(self, trust: f32) -> f32 {
        match self {
            Self::BURST => 0.05,
            Self::LEFTOVER => 0.2_f32.powf(trust),
            Self::ANSWER | Self(..NUM_SIZES) => 1.0,
            _ => 5.0_f32.powf(trust),
        }
    }

    pub fn index(self) -> usize {
        self.0.into()
    }
}
