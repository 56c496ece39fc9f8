//! Which of the blocks that a request computes are worth publishing.
//!
//! Full attention needs all its blocks for any hit. A state or a window serves only hits that end
//! just there, so it is kept where a later request is likely to start.

use crate::error::ensure;
use crate::{Group, LayerKind, Layout, Prompt, Result};

/// Where states and windows are kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Retention {
    /// Wherever a hit can end.
    All,
    /// At the end of a prompt and at junctions. A state is kept at the end of the answer too.
    Landmarks,
    /// At the landmarks, and at every multiple of this many tokens.
    Every(usize),
}

impl Retention {
    pub(crate) fn check(self, common_boundary: usize) -> Result<()> {
        if let Self::Every(interval) = self {
            ensure!(
                interval > 0 && interval.is_multiple_of(common_boundary),
                InvalidArgument,
                "the retention interval must be a multiple of the {common_boundary} tokens after \
                 which every group ends a block, got {interval}"
            );
        }
        Ok(())
    }
}

impl Layout {
    /// Whether to publish the block of `group` that ends at `position`.
    #[inline]
    pub(crate) fn keeps_boundary(&self, group: &Group, position: usize, prompt: &Prompt) -> bool {
        let keeps_all = self.settings.retention == Retention::All;
        match group.kind {
            LayerKind::SlidingWindow(window) => {
                let is_read_from = |hit| (position..position + window.reach).contains(&hit);
                let landmarks = self.landmarks(prompt).map(|it| self.align_down(it));
                self.next_periodic(position).is_some_and(is_read_from)
                    || landmarks.into_iter().any(is_read_from)
            }
            // A request that ends anywhere else starts its drafts too far on to read this.
            LayerKind::DraftWindow { .. } => {
                let is_read_from = |landmark| {
                    let read = group.needed_by_hit(self.align_down(landmark), landmark + 1);
                    read.contains(&group.last_column(position))
                };
                keeps_all || self.landmarks(prompt).into_iter().any(is_read_from)
            }
            LayerKind::State { .. } => {
                let is_before = |it| self.last_boundary(it, group.block_size) == position;
                self.next_periodic(position) == Some(position)
                    || self.landmarks(prompt).into_iter().any(is_before)
            }
            _ => true,
        }
    }

    /// Whether to publish a block of `group` that is filled only as far as `position`.
    pub(crate) fn keeps_inside(&self, group: &Group, position: usize, prompt: &Prompt) -> bool {
        self.settings.hits_inside_blocks
            && (position == self.longest_reusable(prompt.num_tokens)
                || (group.is_state() && Some(position) == self.exact_junction(prompt)))
    }

    /// The junction, if a state is kept just there and not at the boundary before it.
    pub(crate) fn exact_junction(&self, prompt: &Prompt) -> Option<usize> {
        let is_wanted = self.settings.hits_inside_blocks && self.settings.junctions_inside_blocks;
        (is_wanted && prompt.junction <= prompt.num_tokens).then_some(prompt.junction)
    }

    /// Where the answer's latest state is, if it is to be held until the request ends.
    pub(crate) fn answer_landmark(&self, num_settled: usize, prompt: &Prompt) -> Option<usize> {
        let position = self.last_boundary(num_settled, self.state_size?);
        let is_sparse = self.settings.retention != Retention::All;
        (is_sparse && position > prompt.num_tokens).then_some(position)
    }

    /// Where the same prompt, a longer one and a sibling would start.
    fn landmarks(&self, prompt: &Prompt) -> [usize; 3] {
        let lookahead = self.settings.hash_lookahead.max(1);
        let repeat = prompt.num_tokens.saturating_sub(lookahead);
        [repeat, prompt.num_tokens, prompt.junction]
    }

    fn next_periodic(&self, position: usize) -> Option<usize> {
        match self.settings.retention {
            Retention::All => Some(position.next_multiple_of(self.alignment)),
            Retention::Every(interval) => Some(position.next_multiple_of(interval)),
            Retention::Landmarks => None,
        }
    }
}
