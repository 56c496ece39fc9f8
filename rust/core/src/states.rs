//! Which position each of a request's recurrent states really holds.
//!
//! A column's place in its row says nothing of that. The worker leaves a state wherever a chunk
//! ends, and may put a checkpoint one column earlier. So each step is recorded here as the worker
//! will run it, and a state can be published only by asking for the column that holds a position.

use std::ops::Range;

use crate::{Group, LayerKind, Layout, Prompt, Retention, Step};

/// A column that holds the state after exactly `position` tokens.
#[derive(Debug, Clone, Copy)]
pub struct Snapshot {
    pub column: usize,
    pub position: usize,
}

#[derive(Default)]
pub struct States {
    /// What prefill chunks have left behind.
    snapshots: Vec<Snapshot>,
    /// The tokens decoded since. Decoding leaves the state of each boundary in its own column.
    decoded: Range<usize>,
}

impl States {
    /// Records a step of a row whose columns before `first_held` are gone.
    #[inline(never)]
    pub fn record(&mut self, layout: &Layout, group: &Group, step: &Step, first_held: usize) {
        let untouched = first_held..group.column(step.start);
        self.snapshots.retain(|it| untouched.contains(&it.column));
        if step.is_decode() && step.start < step.end {
            if self.decoded.is_empty() {
                self.decoded.start = step.start;
            }
            self.decoded.end = step.end;
            return;
        }
        self.decoded = 0..0;
        self.snapshots.extend(layout.checkpoint(group, step));
        self.record_arrival(group, step.end);
    }

    /// Records the state that a hit, a load or a chunk ends with.
    pub fn record_arrival(&mut self, group: &Group, position: usize) {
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

impl Layout {
    /// The state that the worker saves from inside this chunk, whenever that column has a block.
    ///
    /// The worker decides this by itself, from the chunk alone, so the rule here must be its rule.
    pub(crate) fn checkpoint(&self, group: &Group, step: &Step) -> Option<Snapshot> {
        let LayerKind::State {
            checkpoint_stride: Some(stride),
            ..
        } = group.kind
        else {
            return None;
        };
        if step.is_decode() || self.settings.detached_checkpoints {
            return None;
        }
        let position = self.longest_reusable(step.end);
        let column = group.last_column(step.end).checked_sub(1)?;
        let is_saved = step.start.is_multiple_of(self.settings.hash_size)
            && column >= group.column(step.start)
            && position > step.start
            && (position - step.start).is_multiple_of(stride);
        is_saved.then_some(Snapshot { column, position })
    }

    /// The position of the state to order from inside this chunk: the prompt's last, or the
    /// chunk's last boundary if that is later and every state is kept.
    #[inline]
    pub(crate) fn detached_checkpoint(
        &self,
        group: &Group,
        step: &Step,
        prompt: &Prompt,
    ) -> Option<usize> {
        if step.is_decode() || self.detached_stride(group).is_none() {
            return None;
        }
        let boundary = (self.settings.retention == Retention::All)
            .then(|| self.last_boundary(self.longest_reusable(step.end), group.block_size));
        let wanted = boundary
            .into_iter()
            .chain([self.longest_reusable(prompt.num_tokens)]);
        wanted.filter(|&it| self.can_detach(group, step, it)).max()
    }

    /// Whether the worker can be told to save the state at `position` from inside this chunk.
    pub(crate) fn can_detach(&self, group: &Group, step: &Step, position: usize) -> bool {
        self.detached_stride(group).is_some_and(|stride| {
            step.start.is_multiple_of(self.settings.hash_size)
                && (step.start + 1..step.end).contains(&position)
                && (position - step.start).is_multiple_of(stride)
        })
    }

    /// The group's checkpoint stride, if its checkpoints are detached.
    #[inline]
    pub(crate) fn detached_stride(&self, group: &Group) -> Option<usize> {
        match group.kind {
            LayerKind::State {
                checkpoint_stride, ..
            } if self.settings.detached_checkpoints && group.is_cached => checkpoint_stride,
            _ => None,
        }
    }
}
