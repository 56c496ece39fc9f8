//! The list of the tiers below the device: what a load from each costs, and which blocks each has.

use std::ops::Range;

use crate::ids::BlockId;

/// Memory that keeps prefixes for the device. The tiers are in order, from the cheapest to load.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// The host's pinned memory.
    Host,
}

impl Tier {
    pub(crate) const ALL: [Self; 1] = [Self::Host];

    /// The bytes a second of the tier's link: from the least that a working one has, to the usual.
    pub(crate) fn bandwidth(self) -> Range<f64> {
        match self {
            Self::Host => 4e9..40e9,
        }
    }
}

/// The end of the device's block ids, and then of each tier's. Each tier's follow the one before.
#[derive(Debug, Clone, Copy)]
pub struct TierIds([BlockId; Tier::ALL.len() + 1]);

impl TierIds {
    pub fn new(num_device_blocks: usize) -> Self {
        Self([num_device_blocks as BlockId; Tier::ALL.len() + 1])
    }

    pub fn set_capacity(&mut self, tier: Tier, num_blocks: usize) {
        let old = self.of(tier).len() as BlockId;
        for end in &mut self.0[tier as usize + 1..] {
            *end = *end - old + num_blocks as BlockId;
        }
    }

    pub fn of(self, tier: Tier) -> Range<BlockId> {
        self.0[tier as usize]..self.0[tier as usize + 1]
    }

    /// The ids of all the tiers.
    pub fn all(self) -> Range<BlockId> {
        self.0[0]..self.0[Tier::ALL.len()]
    }

    /// A block's tier, or `None` if it is on the device.
    #[inline]
    pub fn tier_of(self, block: BlockId) -> Option<Tier> {
        (Tier::ALL.into_iter()).rfind(|&tier| block >= self.of(tier).start)
    }
}
