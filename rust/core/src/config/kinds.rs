//! The kinds of layer. Each is a rule with three parts: which blocks a step needs, which of them a
//! request has outgrown, and which a hit needs.
//!
//! A request has a row of blocks in each group. Column `i` is for the tokens from
//! `i * block_size`, and holds the null block where the layers read nothing.

use std::ops::Range;

use super::step::{Prompt, Step, floor_to};

/// What a group's layers read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LayerKind {
    /// Every earlier token.
    FullAttention,
    /// The whole prompt and the latest output tokens, as in vLLM's R-SWA.
    Rswa {
        /// The number of output tokens.
        window: usize,
    },
    /// The latest tokens.
    SlidingWindow(Window),
    /// The latest tokens, for a drafter that reads only once the prefill is over.
    DraftWindow {
        /// The window that a draft reads.
        window: Window,
        /// The distance from a step's end back to the window's, if every draft in flight is
        /// rejected.
        tail: usize,
    },
    /// The earlier tokens of a token's own chunk.
    ChunkedLocal {
        /// The number of tokens in one chunk.
        chunk: usize,
    },
    /// The encoder's output.
    CrossAttention,
    /// Blocks that are rewritten in place: a circular buffer, or a state that is never cached.
    Fixed {
        /// The number of blocks that a request has.
        num_blocks: usize,
    },
    /// A Mamba or other recurrent state. The worker keeps it in the column where a step ended.
    State {
        /// The number of speculative blocks, which follow it and hold the state after each draft.
        num_speculative: usize,
        /// The kernels can save a state at each multiple of this offset into a chunk, if at all.
        checkpoint_stride: Option<usize>,
    },
}

/// The span of a sliding window.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    /// The number of earlier tokens that a token reads: vLLM's `sliding_window - 1`.
    pub lookback: usize,
    /// vLLM's `extra_retained_tokens`: further tokens that a drafter goes back over.
    pub extra_retained: usize,
}

/// A group of layers that share one block table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Group {
    /// The rule that these layers follow.
    pub kind: LayerKind,
    /// The number of tokens in one block.
    pub block_size: usize,
    /// Whether its blocks are published, and so whether a hit needs them.
    pub is_cached: bool,
    /// Whether the worker must zero a block before its first use.
    pub is_zeroed: bool,
    /// The most blocks that the engine has sized the pool to give one request, if its length
    /// does not decide that.
    pub max_blocks_per_request: Option<usize>,
    /// Whether a hit can use blocks that its own step writes. Attention writes them before it
    /// reads. A layer that does both in one launch cannot, and a state never can.
    pub same_step_hits: bool,
}

impl Group {
    /// A group that is cached, and not zeroed.
    pub fn new(kind: LayerKind, block_size: usize) -> Self {
        Self {
            kind,
            block_size,
            is_cached: true,
            is_zeroed: false,
            max_blocks_per_request: None,
            same_step_hits: true,
        }
    }

    /// The columns that `step` needs blocks in, unless it has outgrown them.
    #[inline(always)]
    pub(crate) fn needed_by_step(&self, step: &Step, prompt: &Prompt) -> Range<usize> {
        match self.kind {
            LayerKind::FullAttention
            | LayerKind::Rswa { .. }
            | LayerKind::SlidingWindow(_)
            | LayerKind::ChunkedLocal { .. } => 0..self.blocks_for(step.num_slots),
            LayerKind::DraftWindow { tail, .. } => {
                self.column(step.end.saturating_sub(tail))..self.blocks_for(step.num_slots)
            }
            LayerKind::CrossAttention => 0..self.blocks_for(prompt.num_encoder_tokens),
            LayerKind::Fixed { num_blocks } => 0..num_blocks,
            LayerKind::State {
                num_speculative, ..
            } => self.last_column(step.end)..self.blocks_for(step.end) + num_speculative,
        }
    }

    /// The columns that nothing from `position` on reads.
    #[inline]
    pub(crate) fn outgrown(&self, position: usize, prompt: &Prompt) -> Range<usize> {
        match self.kind {
            LayerKind::FullAttention | LayerKind::CrossAttention | LayerKind::Fixed { .. } => 0..0,
            LayerKind::Rswa { window } => {
                self.blocks_for(prompt.num_tokens)..self.column(position.saturating_sub(window))
            }
            LayerKind::SlidingWindow(window) | LayerKind::DraftWindow { window, .. } => {
                0..self.column(position.saturating_sub(window.lookback + window.extra_retained))
            }
            LayerKind::ChunkedLocal { chunk } => 0..self.column(floor_to(position, chunk)),
            LayerKind::State { .. } => 0..self.last_column(position),
        }
    }

    /// The columns that must be cached for a request of `length` tokens to start at `hit`.
    pub(crate) fn needed_by_hit(&self, hit: usize, length: usize) -> Range<usize> {
        let first_read = match self.kind {
            LayerKind::FullAttention
            | LayerKind::Rswa { .. }
            | LayerKind::CrossAttention
            | LayerKind::Fixed { .. } => 0,
            LayerKind::SlidingWindow(window) => hit.saturating_sub(window.lookback),
            LayerKind::DraftWindow { window, .. } => {
                hit.min(length.saturating_sub(window.lookback + window.extra_retained))
            }
            LayerKind::ChunkedLocal { chunk } => floor_to(hit, chunk),
            LayerKind::State { .. } => hit.saturating_sub(1),
        };
        self.column(first_read)..self.blocks_for(hit)
    }

    pub(crate) fn is_state(&self) -> bool {
        matches!(self.kind, LayerKind::State { .. })
    }

    /// The earlier tokens that a token reads, if this is a sliding window.
    pub(crate) fn lookback(&self) -> Option<usize> {
        match self.kind {
            LayerKind::SlidingWindow(window) => Some(window.lookback),
            _ => None,
        }
    }

    /// Whether two published blocks with one key can stand for each other in a running request.
    pub(crate) fn allows_dedup(&self) -> bool {
        // A state is rewritten in place, and no hash says where a request's prompt ends.
        !self.is_state() && !matches!(self.kind, LayerKind::Rswa { .. })
    }

    /// Whether a hit needs every block from the first. Groups that need fewer are called sparse.
    pub(crate) fn is_dense(&self) -> bool {
        matches!(self.kind, LayerKind::FullAttention | LayerKind::Rswa { .. })
    }

    /// The column of the token at `position`.
    #[inline]
    pub(crate) fn column(&self, position: usize) -> usize {
        // Every step of every request comes here, and a division is its slowest instruction.
        if self.block_size.is_power_of_two() {
            return position >> self.block_size.trailing_zeros();
        }
        position / self.block_size
    }

    /// The column of the last of `num_tokens` tokens.
    #[inline]
    pub(crate) fn last_column(&self, num_tokens: usize) -> usize {
        self.column(num_tokens.saturating_sub(1))
    }

    /// How many blocks hold `num_tokens` tokens.
    #[inline]
    pub(crate) fn blocks_for(&self, num_tokens: usize) -> usize {
        self.last_column(num_tokens) + usize::from(num_tokens > 0)
    }

    pub(crate) fn is_boundary(&self, position: usize) -> bool {
        self.column(position) * self.block_size == position
    }
}
