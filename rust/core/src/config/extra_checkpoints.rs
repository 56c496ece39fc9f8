//! Where a request leaves extra checkpoints under [`StateRetention::AsRoomAllows`], and what they
//! save.
//!
//! A request that shares only a part of an earlier one, after an edit or a fork, starts from the
//! last checkpoint in that part. An extra checkpoint is worth the prefill that it saves for the
//! memory that it takes, where the attention that it serves is worth 1:
//!
//! ```text
//! worth = chance of starting there * tokens saved / tokens whose attention takes as much memory
//! ```
//!
//! Along a prompt, the chance and the saving both grow with the gap to the next checkpoint. Each is
//! valued by the gap that it would have if those between had gone. So
//! every second one is evicted first, and the rest stay evenly spread.
//!
//! For example, a prompt of 65,536 tokens has a checkpoint as large as 2,048 tokens after every
//! 8,192. Those at odd multiples are worth (1/32 * 1/8) * 4 = 1/64, and the one in the middle is
//! worth (1/32 * 1/2) * 16 = 1/4.

use std::ops::RangeInclusive;

use super::kinds::{Group, LayerKind};
use super::layout::Layout;
use super::settings::StateRetention;
use super::step::Prompt;

/// The most tokens at a prompt's end that are expected to change in the next request. A chat
/// template rewrites a few, such as the marker that opens the model's reasoning.
pub const MAX_TAIL_TOKENS: usize = 128;
/// The greatest part of a prompt that counts as its tail.
const TAIL_DIVISOR: usize = 8;
/// The tokens of prefill that take about as long as one more step does.
const TOKENS_PER_STEP: usize = 512;
/// The presumed chance that a request which reuses a prompt leaves it on the way.
const FORK_CHANCE: f32 = 1.0 / 32.0;
/// The least worth at which a conversation keeps the checkpoint at the start of its task. A task
/// has only one, and without it a rewind may hit nothing at all.
const MIN_REWIND_WORTH: f32 = 1.0 / 16.0;
/// The most blocks by which the state before a prompt's tail moves back, to save a step.
const MAX_BLOCKS_BACK: usize = 3;

impl Layout {
    /// Whether requests leave extra checkpoints.
    #[inline]
    pub fn has_extra_checkpoints(&self) -> bool {
        self.settings.retention == StateRetention::AsRoomAllows && self.checkpoint_size > 0
    }

    /// The least distance between two checkpoints along a prompt. It keeps windows from
    /// overlapping, and lets checkpoints take at most twice the memory of their attention.
    pub fn checkpoint_spacing(&self) -> usize {
        let windows = self.checkpoint_groups().filter_map(|(_, it)| it.lookback());
        let least = windows.fold(self.checkpoint_size / 2, |least, it| least.max(2 * it));
        self.alignment * least.div_ceil(self.alignment).next_power_of_two()
    }

    /// The fewest tokens that the checkpoint before a prompt's tail must save. A state there ends a
    /// chunk early, so it must pay for a step as well as for its memory.
    pub fn min_tokens_before_tail(&self) -> usize {
        (self.state_block_size).map_or(0, |_| {
            self.checkpoint_size.max(TOKENS_PER_STEP) + self.tokens_back()
        })
    }

    /// The positions at which a request may start if it changes only the prompt's tail.
    pub(crate) fn tail_hits(&self, prompt: &Prompt) -> RangeInclusive<usize> {
        let num_changed = MAX_TAIL_TOKENS.min(prompt.num_tokens / TAIL_DIVISOR);
        let unit = self.state_block_size.unwrap_or(1);
        self.last_boundary(prompt.num_tokens - num_changed, unit)
            ..=self.longest_reusable(prompt.num_tokens)
    }

    /// The positions at which a chunk may end to leave a state before the tail, the best first.
    /// There are none if that would not pay for a chunk from `start`.
    pub(crate) fn stops_before_tail(
        &self,
        start: usize,
        prompt: &Prompt,
    ) -> impl Iterator<Item = usize> + Clone {
        let (best, last) = self.tail_hits(prompt).into_inner();
        let earliest = best.saturating_sub(self.tokens_back());
        let pays = self.has_extra_checkpoints() && best >= start + self.min_tokens_before_tail();
        let unit = self.last_boundary_unit();
        (earliest..=best)
            .rev()
            .step_by(unit)
            .filter(move |_| pays && best < last)
    }

    /// Whether a checkpoint is one of those for a request that changes only the prompt's tail.
    pub(crate) fn serves_tail(&self, position: usize, prompt: &Prompt) -> bool {
        position + self.tokens_back() >= *self.tail_hits(prompt).start()
    }

    /// The positions at which a rewind to a prompt of `num_tokens` may start. There are none if
    /// rewinds are too rare to pay for a checkpoint, or if its prefill takes less than a step.
    pub(crate) fn rewind_hits(
        &self,
        num_tokens: usize,
        rewind_rate: f32,
    ) -> Option<RangeInclusive<usize>> {
        let prompt = Prompt {
            num_tokens,
            ..Prompt::default()
        };
        let saving = rewind_rate * num_tokens as f32;
        let pays = self.checkpoint_size > 0
            && num_tokens >= TOKENS_PER_STEP
            && saving >= MIN_REWIND_WORTH * self.checkpoint_size as f32;
        pays.then(|| {
            self.tail_hits(&prompt)
                .start()
                .saturating_sub(self.tokens_back())..=num_tokens
        })
    }

    /// How far the state before the tail may move back, so that the last chunk can still save the
    /// prompt's own state from inside.
    fn tokens_back(&self) -> usize {
        let saves_mid_chunk = |it: &Group| {
            matches!(
                it.kind,
                LayerKind::State {
                    checkpoint_stride: Some(_),
                    ..
                }
            )
        };
        usize::from(self.groups.iter().any(saves_mid_chunk))
            * MAX_BLOCKS_BACK
            * self.last_boundary_unit()
    }

    fn last_boundary_unit(&self) -> usize {
        self.alignment.max(self.state_block_size.unwrap_or(1))
    }

    /// The tokens that an extra checkpoint can expect to save, if its request is reused at all.
    /// `previous` is the position of the request's checkpoint before this one.
    pub(crate) fn expected_saving(
        &self,
        previous: usize,
        position: usize,
        prompt: &Prompt,
        tail_edit_rate: f32,
    ) -> f32 {
        let saved = (position - previous) as f32;
        if position > prompt.num_tokens {
            saved
        } else if self.serves_tail(position, prompt) {
            tail_edit_rate * saved
        } else {
            let gap = (1_usize << (previous ^ position).ilog2()) as f32;
            FORK_CHANCE * gap / prompt.num_tokens as f32 * gap
        }
    }
}
