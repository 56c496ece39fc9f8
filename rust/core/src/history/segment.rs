//! A request's tokens, divided into segments that each have one class.

use super::class::Class;

/// The tokens from the end of the previous segment, or from the request's start.
#[derive(Debug, Clone, Copy)]
pub struct Segment {
    /// The segment's end, counted in hashes.
    pub end: usize,
    pub class: Class,
    /// The number of requests in a row that have reused it without going any further.
    pub num_repeats: u8,
    /// The end of the first prompt of its conversation's current [task](super::tasks), or 0.
    pub task_start: usize,
    /// The number of its request's hashes that had been seen before.
    pub(super) num_seen: usize,
    /// The number of earlier requests that led up to it.
    pub(super) num_uses: u8,
    /// The mean base-2 logarithm of its conversation's inter-turn gaps.
    pub(super) log_gap: f32,
}

impl Segment {
    pub(super) fn shared(end: usize, num_uses: u8, num_repeats: u8) -> Self {
        Self {
            end,
            class: Class::shared(num_uses),
            num_repeats,
            task_start: 0,
            num_seen: end,
            log_gap: 0.0,
            num_uses,
        }
    }

    /// Appends the segment unless it is empty. It absorbs a last segment of the same class.
    pub(super) fn append_to(self, segments: &mut Vec<Self>) {
        if segments.last().is_none_or(|last| last.end < self.end) {
            segments.pop_if(|last| last.class == self.class);
            segments.push(self);
        }
    }
}
