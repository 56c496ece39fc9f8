//! Classes of tokens that tend to be reused alike. How they are reused is learned, not stated here.

use crate::error::Result;
use crate::saved::Reader;

const NUM_SIZES: u8 = 5;
const NUM_GAPS: u8 = 16;
const NUM_USES: u8 = 6;
const FIRST_BY_GAP: u8 = 2 * NUM_SIZES;
const FIRST_SHARED: u8 = FIRST_BY_GAP + NUM_GAPS;

/// The part that a segment of tokens played in its request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class(u8);

impl Class {
    /// Generated tokens.
    pub const ANSWER: Self = Self(FIRST_SHARED + NUM_USES);
    /// The rest of a prompt, after a later request has reused its start and then branched off.
    pub const ABANDONED: Self = Self(Self::ANSWER.0 + 1);
    /// A new prompt in a scan, which is an unusually long streak of new prompts.
    pub const SCAN: Self = Self(Self::ABANDONED.0 + 1);
    pub const COUNT: usize = Self::SCAN.0 as usize + 1;

    /// The class of a prompt's own tokens, after `num_turns` earlier turns of its conversation.
    ///
    /// The first two turns are told apart by how many tokens they added. By the third, the
    /// conversation has shown its `log_gap`: the mean base-2 logarithm of its inter-turn gaps. But
    /// an early turn that adds thousands of tokens may be new work, and counts as a second turn.
    pub fn own(num_turns: u8, num_added: usize, log_gap: f32) -> Self {
        let size = (num_added / 256).max(1).ilog2().div_ceil(2) as u8;
        match num_turns {
            0 | 1 => Self(num_turns * NUM_SIZES + size.min(NUM_SIZES - 1)),
            2 | 3 if size >= 2 => Self(NUM_SIZES + size.min(NUM_SIZES - 1)),
            _ => Self(FIRST_BY_GAP + (log_gap as u8).min(NUM_GAPS - 1)),
        }
    }

    /// The class of a start that different prompts share, and that `num_uses` requests have used.
    pub fn shared(num_uses: u8) -> Self {
        Self(FIRST_SHARED + (num_uses.max(1).ilog2() as u8).min(NUM_USES - 1))
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u8).map(Self)
    }

    /// Whether these are prompt tokens that only one conversation has used.
    pub fn is_own(self) -> bool {
        self.0 < FIRST_SHARED || self == Self::SCAN
    }

    pub fn is_shared(self) -> bool {
        (FIRST_SHARED..Self::ANSWER.0).contains(&self.0)
    }

    /// The prior for how many times likelier than average this class is to be reused.
    ///
    /// `trust` falls from 1 to 0 as evidence comes in, which takes every prior to 1. Only a scan
    /// keeps its prior, since scans are rare and each is a surprise.
    pub fn prior_ratio(self, trust: f32) -> f32 {
        match self {
            Self::SCAN => 0.05,
            Self::ABANDONED => 0.2_f32.powf(trust),
            Self::ANSWER | Self(..NUM_SIZES) => 1.0,
            _ => 5.0_f32.powf(trust),
        }
    }

    pub fn index(self) -> usize {
        self.0.into()
    }

    /// Reads an [index](Self::index).
    pub fn read(reader: &mut Reader<'_>) -> Result<Self> {
        reader.get(0..=Self::COUNT as u8 - 1).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn early_turns_differ_by_size_and_later_ones_by_gap() {
        assert_ne!(Class::own(0, 100, 3.0), Class::own(0, 5_000, 3.0));
        assert_ne!(Class::own(0, 100, 3.0), Class::own(1, 100, 3.0));
        assert_eq!(Class::own(1, 100, 3.0), Class::own(1, 100, 9.0));
        assert_eq!(Class::own(2, 100, 3.0), Class::own(9, 5_000, 3.9));
        assert_ne!(Class::own(2, 100, 3.0), Class::own(2, 100, 4.0));
    }

    #[test]
    fn extreme_inputs_stay_in_their_own_range_of_classes() {
        for num_turns in [0, 1, 2, u8::MAX] {
            assert!(Class::own(num_turns, usize::MAX, f32::MAX).is_own());
        }
        assert!(Class::shared(0).is_shared() && Class::shared(u8::MAX).is_shared());
    }
}
