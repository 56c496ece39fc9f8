//! The aligned split: where a prefill chunk of a model with recurrent states ends.
//!
//! A state exists only where a chunk has ended. So chunks end where a hit can start: on a block
//! boundary, at the end of the prompt, at a junction. A chunk that cannot get so far leaves an
//! unpublished state, and the next chunk stops at the boundary.
//!
//! For example, with blocks of 512 tokens and a budget of 1,200, a prompt of 2,100 tokens runs in
//! chunks that end at 1,024, 2,048 and 2,100. A repeat of the prompt then hits 2,048 tokens.

use super::kinds::{Group, LayerKind};
use super::layout::Layout;
use super::settings::Settings;
use super::step::{Prompt, Step, prefill_end};
use crate::error::{Result, ensure};

impl Layout {
    /// How many of the tokens from `offer.start` to `offer.end` to compute now.
    ///
    /// `best_budget` is the most that the request could get by waiting for the prefills ahead of
    /// it. The answer is 0 only if that reaches a boundary and this offer does not, or if the
    /// request must let its previous chunk finish.
    pub fn split(&self, offer: &Step, prompt: &Prompt, best_budget: usize) -> usize {
        let &Step { start, length, .. } = offer;
        let prefill_end = prefill_end(prompt.num_tokens, length);
        let Some(block_size) = self.state_block_size else {
            return offer.end - start;
        };
        let is_near_capacity = self.is_near_capacity(length);
        if is_near_capacity && offer.num_confirmed < start.min(prefill_end) {
            return 0;
        }
        if start >= prefill_end {
            return offer.end - start;
        }

        let before_tail = self
            .stop_before_tail(offer, prompt)
            .filter(|_| !is_near_capacity);
        // The engine would move an end that leaves too little, and the states would not follow.
        let latest_end = Some(length.saturating_sub(self.settings.min_last_chunk))
            .filter(|&end| start < end && end < offer.end && offer.end < length);
        let limits = [before_tail, latest_end].into_iter().flatten();
        let offer = &Step {
            end: limits.fold(offer.end, usize::min),
            ..*offer
        };
        let is_last = offer.end >= prefill_end;
        let aligned_end = offer.end - offer.end % block_size;
        let reaches_boundary = aligned_end > start;
        let mut end = match is_last || !reaches_boundary {
            true => offer.end,
            false => aligned_end,
        };
        let mut is_useful = is_last || reaches_boundary || latest_end.is_some();
        for stop in self.stops(offer, prompt, block_size) {
            let leaves_enough = stop + self.settings.min_last_chunk <= length;
            if start < stop && stop <= end && leaves_enough {
                (end, is_useful) = (stop, true);
            }
        }
        if is_useful || best_budget < block_size {
            end - start
        } else {
            0
        }
    }

    /// Where to leave a state before the prompt's tail. If it can, it leaves a rest that takes one
    /// step.
    fn stop_before_tail(&self, offer: &Step, prompt: &Prompt) -> Option<usize> {
        let mut stops = (self.stops_before_tail(offer.start, prompt))
            .filter(|stop| stop + self.settings.min_last_chunk <= offer.length);
        let wanted = self.longest_reusable(prompt.num_tokens);
        let leaves_one_step = |&stop: &usize| {
            self.every_state_can_be_saved(&Step::prefill(stop, offer.length), wanted)
        };
        stops.clone().find(leaves_one_step).or(stops.next())
    }

    /// The positions that a chunk must not run past. 0 stands for none.
    fn stops(&self, offer: &Step, prompt: &Prompt, block_size: usize) -> [usize; 4] {
        let may_copy = self.settings.partial_hash_hits && !self.is_near_capacity(offer.length);
        let junction = (self.exact_junction(prompt).filter(|_| may_copy))
            .unwrap_or_else(|| self.last_boundary(prompt.junction, block_size));
        let is_last = offer.end >= prefill_end(prompt.num_tokens, offer.length);
        let last_boundary = self.last_boundary(self.longest_reusable(offer.length), block_size);
        let wanted = Some(self.longest_reusable(prompt.num_tokens))
            .filter(|&position| position > offer.start)
            .unwrap_or(last_boundary);
        if is_last && junction <= offer.start && self.every_state_can_be_saved(offer, wanted) {
            return [0; 4];
        }
        let next_boundary = offer.start.next_multiple_of(block_size);
        let prompt_end = Some(self.longest_reusable(prompt.num_tokens))
            .filter(|&position| may_copy && position > last_boundary);
        [
            junction,
            next_boundary,
            last_boundary,
            prompt_end.unwrap_or(0),
        ]
    }

    /// Whether the chunk can have a checkpoint in every group. A detached one is at `wanted`.
    fn every_state_can_be_saved(&self, chunk: &Step, wanted: usize) -> bool {
        let mut states = self.groups.iter().filter(|group| group.is_state());
        states.all(|group| {
            self.checkpoint_in_row(group, chunk).is_some() || self.can_detach(group, chunk, wanted)
        })
    }
}

/// [`Layout::split`] for an engine that caches one state for each block, with default settings.
///
/// The request has `length` tokens, `num_prompt_tokens` of them its prompt, and a state after
/// `start`. The answer is at most `budget`, and 0 only if there is no budget or no token left.
///
/// ```
/// # use kvtide_core::aligned_split;
/// let chunk_from = |start| aligned_split(start, 1_200, 512, 2_100, 2_100);
/// assert_eq!([chunk_from(0)?, chunk_from(1_024)?, chunk_from(2_048)?], [1_024, 1_024, 52]);
/// # Ok::<(), kvtide_core::Error>(())
/// ```
pub fn aligned_split(
    start: usize,
    budget: usize,
    block_size: usize,
    num_prompt_tokens: usize,
    length: usize,
) -> Result<usize> {
    ensure!(
        start <= length && num_prompt_tokens <= length,
        InvalidArgument,
        "a request of {length} tokens cannot have {start} computed and {num_prompt_tokens} in \
         its prompt"
    );
    let kind = LayerKind::State {
        num_speculative: 0,
        checkpoint_stride: None,
    };
    let groups = vec![Group::new(kind, block_size)];
    let layout = Layout::new(1, groups, Settings::new(block_size))?;
    let offer = Step {
        end: length.min(start.saturating_add(budget)),
        ..Step::prefill(start, length)
    };
    let prompt = Prompt {
        num_tokens: num_prompt_tokens,
        ..Prompt::default()
    };
    Ok(layout.split(&offer, &prompt, 0))
}
