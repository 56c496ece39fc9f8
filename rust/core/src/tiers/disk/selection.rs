//! Which blocks a full disk gets: the likeliest to be reused, up to a share of the new ones.
//!
//! ```text
//! credit      += (SHARE * new blocks - blocks taken) / most credit,    within 0..=1
//! least chance = LIKELY - credit * (LIKELY - UNLIKELY)
//! ```
//!
//! So the least chance settles where the share is just spent. A fixed one would not do, since most
//! of a chat's tokens are first turns, which have about one chance and would be taken all or none.
//!
//! For example, a fifth of the new blocks are later turns with a chance of 0.6, and the rest are
//! first turns with 0.3. The later turns are all taken. The credit stays near a half, where the
//! least chance is 0.3, and lets one first turn in three pass.

/// A block with this chance is taken whatever the credit, so agents lose nothing by the share.
pub const LIKELY: f32 = 0.5;
/// A block with less than this chance is never taken.
const UNLIKELY: f32 = 0.1;
/// It is under a half, since a block that was lost and is computed again counts as new.
const SHARE: f32 = 0.45;
/// The most credit, as a part of the blocks in memory.
const MOST_CREDIT: f32 = 0.25;

#[derive(Default)]
pub struct Selection {
    credit: f32,
}

impl Selection {
    /// The least chance for which the next offer's blocks are taken.
    pub fn least_chance(&self) -> f32 {
        LIKELY - self.credit * (LIKELY - UNLIKELY)
    }

    /// Counts an offer's blocks that the disk lacked. Those taken need not be among the new.
    pub fn count(&mut self, num_new: usize, num_taken: usize, num_in_memory: usize) {
        let earned = SHARE * num_new as f32 - num_taken as f32;
        let most = MOST_CREDIT * num_in_memory as f32;
        self.credit = (self.credit + earned / most).clamp(0.0, 1.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of the offers that are taken at each of some chances, which come in turn.
    fn shares_taken<const N: usize>(chances: [f32; N]) -> [f32; N] {
        let (mut selection, mut num_taken) = (Selection::default(), [0_u16; N]);
        for index in (0..N).cycle().take(1_000 * N) {
            let is_taken = chances[index] >= selection.least_chance();
            selection.count(10, 10 * usize::from(is_taken), 1_000);
            num_taken[index] += u16::from(is_taken);
        }
        num_taken.map(|count| f32::from(count) / 1_000.0)
    }

    #[test]
    fn the_share_goes_to_the_likeliest() {
        let [lowest, middle, highest] = shares_taken([0.15, 0.3, 0.4]);
        assert!(lowest == 0.0 && highest > 0.98);
        assert!((0.3..0.36).contains(&middle));
    }

    #[test]
    fn the_likely_and_the_unlikely_go_by_no_share() {
        assert_eq!(shares_taken([0.9, 0.5, 0.4]), [1.0, 1.0, 0.0]);
        assert_eq!(shares_taken([0.05]), [0.0]);
    }
}
