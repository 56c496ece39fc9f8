//! Scan detection, which notices a flood of one-off prompts long before their ages would show it.
//!
//! A *streak* is a number of new prompts with no reuse between them. A prompt is part of a scan if
//!
//! ```text
//! streak > SHORTEST_SCAN + SURPRISE * usual streak
//! ```
//!
//! For example, where one prompt in three is new, the usual streak is 0.5. So the eighth new prompt
//! in a row is the first of a scan.

use crate::error::Result;
use crate::saved::{Reader, Writer};

/// By chance, a streak is this many times its usual length about once in 3,000.
const SURPRISE: f32 = 8.0;
const SHORTEST_SCAN: f32 = 3.0;
/// The number of streaks that the usual length is a mean of.
const MEMORY: u8 = 64;

#[derive(Default)]
pub struct ScanDetector {
    streak: f32,
    /// The usual length of a streak. It is `None` until something has been reused.
    usual: Option<f32>,
    num_streaks: u8,
}

impl ScanDetector {
    /// Counts a prompt, and returns whether it is part of a scan.
    pub fn observe(&mut self, is_new: bool) -> bool {
        let limit = (self.usual).map_or(f32::MAX, |it| SHORTEST_SCAN + SURPRISE * it);
        if is_new {
            self.streak += 1.0;
            return self.streak > limit;
        }
        // A streak counts only up to the limit, so that one scan does not hide the next. The first
        // streak does not count at all, since it only filled an empty cache.
        self.num_streaks = (self.num_streaks + 1).min(MEMORY);
        let updated =
            |usual| usual + (self.streak.min(limit) - usual) / f32::from(self.num_streaks);
        (self.usual, self.streak) = (Some(self.usual.map_or(0.0, updated)), 0.0);
        false
    }

    pub fn save(&self, writer: &mut Writer) {
        writer.put(self.streak);
        writer.put(self.num_streaks);
        writer.put(self.usual.unwrap_or(0.0));
    }

    pub fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let (streak, num_streaks) = (reader.get(0.0..=1e9)?, reader.get(0..=MEMORY)?);
        let usual = reader.get(0.0..=1e9)?;
        Ok(Self {
            streak,
            usual: (num_streaks > 0).then_some(usual),
            num_streaks,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many new prompts in a row come before the first that counts as a scan's.
    fn patience(detector: &mut ScanDetector) -> usize {
        (0..1_000).take_while(|_| !detector.observe(true)).count()
    }

    fn after_one_new_prompt_in_three() -> ScanDetector {
        let mut detector = ScanDetector::default();
        (0..3_000).for_each(|it| _ = detector.observe(it % 3 == 0));
        detector
    }

    #[test]
    fn nothing_is_a_scan_before_anything_is_reused() {
        assert_eq!(patience(&mut ScanDetector::default()), 1_000);
    }

    #[test]
    fn a_scan_starts_past_the_limit_and_ends_with_a_reuse() {
        let mut detector = after_one_new_prompt_in_three();
        assert!((6..=7).contains(&patience(&mut detector)));
        assert!(!detector.observe(false) && !detector.observe(true));
    }

    #[test]
    fn a_long_scan_does_not_hide_the_next() {
        let mut detector = after_one_new_prompt_in_three();
        (0..10_000).for_each(|_| _ = detector.observe(true));
        detector.observe(false);
        assert!(patience(&mut detector) <= 8);
    }
}
