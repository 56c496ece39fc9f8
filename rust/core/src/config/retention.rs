//! Which of the blocks that a request computes are published.
//!
//! Full attention needs all its blocks for any hit. A state or a window serves only hits that end
//! just there, so it is published where a later request is likely to start.

use super::kinds::{Group, LayerKind};
use super::layout::Layout;
use super::settings::StateRetention;
use super::step::Prompt;

impl Layout {
    /// Whether to publish the block of `group` that ends at `position`.
    #[inline]
    pub(crate) fn publishes_full_block(
        &self,
        group: &Group,
        position: usize,
        prompt: &Prompt,
    ) -> bool {
        let publishes_all = self.settings.retention == StateRetention::All;
        match group.kind {
            LayerKind::SlidingWindow(window) => {
                let is_read_from = |hit| (position..position + window.lookback).contains(&hit);
                let boundaries = self.replay_boundaries(prompt).map(|it| self.align_down(it));
                self.next_periodic(position).is_some_and(is_read_from)
                    || boundaries.into_iter().any(is_read_from)
            }
            // A request that ends anywhere else starts its drafts too far on to read this.
            LayerKind::DraftWindow { .. } => {
                let is_read_from = |boundary| {
                    let read = group.needed_by_hit(self.align_down(boundary), boundary + 1);
                    read.contains(&group.last_column(position))
                };
                publishes_all || self.replay_boundaries(prompt).into_iter().any(is_read_from)
            }
            LayerKind::State { .. } => {
                let is_before = |it| self.last_boundary(it, group.block_size) == position;
                self.next_periodic(position) == Some(position)
                    || self.replay_boundaries(prompt).into_iter().any(is_before)
            }
            _ => true,
        }
    }

    /// Whether to publish a block of `group` that is filled only as far as `position`.
    pub(crate) fn publishes_partial_block(
        &self,
        group: &Group,
        position: usize,
        prompt: &Prompt,
    ) -> bool {
        self.settings.partial_hash_hits
            && (position == self.longest_reusable(prompt.num_tokens)
                || (group.is_state() && Some(position) == self.exact_junction(prompt)))
    }

    /// The junction, if a state is published just there and not at the boundary before it.
    pub(crate) fn exact_junction(&self, prompt: &Prompt) -> Option<usize> {
        let is_wanted = self.settings.partial_hash_hits && self.settings.shared_prefix_checkpoint;
        (is_wanted && prompt.junction <= prompt.num_tokens).then_some(prompt.junction)
    }

    /// The position of the answer's latest state, if that is to stay in use until the request ends.
    pub(crate) fn answer_boundary(&self, num_confirmed: usize, prompt: &Prompt) -> Option<usize> {
        let position = self.last_boundary(num_confirmed, self.state_block_size?);
        let is_sparse = self.settings.retention != StateRetention::All;
        (is_sparse && position > prompt.num_tokens).then_some(position)
    }

    /// The positions at which the same prompt, a longer one and a sibling would each start.
    fn replay_boundaries(&self, prompt: &Prompt) -> [usize; 3] {
        let lookahead = self.settings.hash_lookahead.max(1);
        let repeat = prompt.num_tokens.saturating_sub(lookahead);
        [repeat, prompt.num_tokens, prompt.junction]
    }

    fn next_periodic(&self, position: usize) -> Option<usize> {
        match self.settings.retention {
            StateRetention::All => Some(position.next_multiple_of(self.alignment)),
            StateRetention::Every(interval) => Some(position.next_multiple_of(interval)),
            StateRetention::ReplayBoundaries | StateRetention::AsRoomAllows => None,
        }
    }
}
