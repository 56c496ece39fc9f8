//! Where the worker saves a mid-chunk checkpoint: a recurrent state from inside a prefill chunk.
//!
//! Such a checkpoint lets a chunk run past a position where a later request may start.

use super::kinds::{Group, LayerKind};
use super::layout::Layout;
use super::settings::StateRetention;
use super::step::{Prompt, Step};

/// A column that holds the state after exactly `position` tokens.
#[derive(Debug, Clone, Copy)]
pub struct Snapshot {
    pub column: usize,
    pub position: usize,
}

impl Layout {
    /// The state that the worker saves from inside this chunk, whenever that column has a block.
    ///
    /// The worker decides this by itself, from the chunk alone, so the rule here must be its rule.
    pub(crate) fn checkpoint_in_row(&self, group: &Group, step: &Step) -> Option<Snapshot> {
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
        let is_saved = step.start.is_multiple_of(self.settings.hash_block_size)
            && column >= group.column(step.start)
            && position > step.start
            && (position - step.start).is_multiple_of(stride);
        is_saved.then_some(Snapshot { column, position })
    }

    /// The position of this chunk's detached checkpoint. It is the prompt's last reusable position,
    /// or the chunk's last boundary if that is later and every state is published.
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
        let boundary = (self.settings.retention == StateRetention::All)
            .then(|| self.last_boundary(self.longest_reusable(step.end), group.block_size));
        let wanted = boundary
            .into_iter()
            .chain([self.longest_reusable(prompt.num_tokens)]);
        wanted.filter(|&it| self.can_detach(group, step, it)).max()
    }

    /// Whether the worker can be told to save the state at `position` from inside this chunk.
    pub(crate) fn can_detach(&self, group: &Group, step: &Step, position: usize) -> bool {
        self.detached_stride(group).is_some_and(|stride| {
            step.start.is_multiple_of(self.settings.hash_block_size)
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
