//! The most requests that clients have lately had outstanding at once.
//!
//! A load generator, or a pool of workers, sends a request only when an earlier one is answered. If
//! all its requests are held, no context can return, and to go on holding would only idle the GPU.

/// The peak is that of the last one or two periods of this many arrivals.
const PERIOD: usize = 64;

#[derive(Default)]
pub struct Concurrency {
    peaks: [usize; 2],
    num_arrivals: usize,
}

impl Concurrency {
    /// Records an arrival, and how many requests are outstanding with it.
    pub fn observe(&mut self, num_outstanding: usize) {
        self.num_arrivals += 1;
        if self.num_arrivals.is_multiple_of(PERIOD) {
            self.peaks = [0, self.peaks[0]];
        }
        self.peaks[0] = self.peaks[0].max(num_outstanding);
    }

    pub fn peak(&self) -> usize {
        self.peaks[0].max(self.peaks[1])
    }
}
