//! Which position each of a request's recurrent states really holds.
//!
//! A column's index says nothing of that. The worker leaves a state wherever a chunk
//! ends, and may put a checkpoint one column earlier. So each step is recorded here as the worker
//! will run it, and a state can be published only by asking for the column that holds a position.

use std::ops::Range;

use crate::config::{Group, Layout, Snapshot, Step};

#[derive(Default)]
pub struct States {
    /// The states that prefill chunks have left behind.
    snapshots: Vec<Snapshot>,
    /// The tokens that have been decoded since. Decoding leaves the state of each boundary in its
    /// own column.
    decoded: Range<usize>,
}

impl States {
    /// Records a step of a row whose columns before `num_trimmed` have been freed.
    #[inline(never)]
    pub fn record_step(&mut self, layout: &Layout, group: &Group, step: &Step, num_trimmed: usize) {
        let untouched = num_trimmed..group.column(step.start);
        self.snapshots.retain(|it| untouched.contains(&it.column));
        if step.is_decode() && step.start < step.end {
            if self.decoded.is_empty() {
                self.decoded.start = step.start;
            }
            self.decoded.end = step.end;
            return;
        }
        self.decoded = 0..0;
        self.snapshots.extend(layout.checkpoint_in_row(group, step));
        self.record_end(group, step.end);
    }

    /// Records the state that a hit, a load or a chunk ends with.
    pub fn record_end(&mut self, group: &Group, position: usize) {
        let column = group.last_column(position);
        self.snapshots.retain(|it| it.column != column);
        self.snapshots.push(Snapshot { column, position });
    }

    #[inline]
    pub fn clear(&mut self) {
        self.snapshots.clear();
        self.decoded = 0..0;
    }

    /// Forgets what steps past `num_written` would have left.
    pub fn forget_after(&mut self, num_written: usize) {
        self.snapshots.retain(|it| it.position <= num_written);
        self.decoded.end = self.decoded.end.min(num_written);
    }

    /// The column that was given the state after exactly `position` tokens. It may be gone since.
    pub fn column_holding(&self, group: &Group, position: usize) -> Option<usize> {
        let was_decoded = self.decoded.start < position && position <= self.decoded.end;
        if was_decoded && group.is_boundary(position) {
            return Some(group.last_column(position));
        }
        let snapshot = self.snapshots.iter().find(|it| it.position == position);
        snapshot.map(|it| it.column)
    }

    /// Whether the latest chunk has left its state in `column`, for the next step to go on from.
    pub fn is_running(&self, column: usize) -> bool {
        self.decoded.is_empty() && self.snapshots.last().is_some_and(|it| it.column == column)
    }

    /// The position of a column that has been published.
    pub fn position_in(&self, group: &Group, column: usize) -> usize {
        let snapshot = self.snapshots.iter().find(|it| it.column == column);
        snapshot.map_or((column + 1) * group.block_size, |it| it.position)
    }
}
