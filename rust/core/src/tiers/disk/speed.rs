//! How fast the disk reads, learned from the latest reads.
//!
//! ```text
//! bandwidth = (bytes + PRIOR_BYTES) / (seconds + PRIOR_BYTES / PRIOR_BANDWIDTH)
//! ```
//!
//! Both sums fade with time. A disk that was too slow to be read from gives no new evidence, so the
//! estimate returns to the prior, and the disk is tried again.

use crate::admission::Seconds;

const PRIOR_BANDWIDTH: f64 = 4e9;
const PRIOR_BYTES: f64 = 256e6;
const HALF_LIFE: Seconds = 30.0;

#[derive(Default)]
pub struct Speed {
    bytes: f64,
    seconds: Seconds,
    observed_at: Seconds,
}

impl Speed {
    pub fn observe(&mut self, bytes: f64, seconds: Seconds, now: Seconds) {
        let kept = self.kept(now);
        (self.bytes, self.seconds) = (self.bytes * kept + bytes, self.seconds * kept + seconds);
        self.observed_at = now;
    }

    pub fn time_to_read(&self, bytes: f64, now: Seconds) -> Seconds {
        let kept = self.kept(now);
        let seconds = self.seconds * kept + PRIOR_BYTES / PRIOR_BANDWIDTH;
        bytes * seconds / (self.bytes * kept + PRIOR_BYTES)
    }

    fn kept(&self, now: Seconds) -> f64 {
        0.5_f64.powf((now - self.observed_at).max(0.0) / HALF_LIFE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_disk_is_believed_at_once_and_forgiven_in_ten_minutes() {
        let mut speed = Speed::default();
        speed.observe(8e9, 80.0, 100.0);
        assert!((9.0..10.0).contains(&speed.time_to_read(1e9, 100.0)));
        assert!(speed.time_to_read(1e9, 700.0) < 0.3);
    }
}
