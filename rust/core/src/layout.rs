//! The shape of a cache: how many blocks it has, and which groups of layers share them.

use crate::error::ensure;
use crate::step::floor_to;
use crate::{Group, LayerKind, Prompt, Result, Retention, Step};

const MAX_BLOCKS: usize = 1 << 26;
const MAX_BLOCK_SIZE: usize = u32::MAX as usize;
const MAX_GROUPS: usize = u16::MAX as usize;

/// How the engine names prefixes and runs steps.
#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// Tokens that one hash adds to the one before it.
    pub hash_size: usize,
    /// Tokens past its end that a hash covers too, because a drafter's keys depend on them.
    pub hash_lookahead: usize,
    /// Whether a hit can end on any hash. One that ends inside a block gets a copy of it.
    pub hits_inside_blocks: bool,
    /// Whether a junction inside a block is worth a chunk's end and a state of its own.
    pub junctions_inside_blocks: bool,
    /// Which states and windows to publish.
    pub retention: Retention,
    /// A chunk either ends the prefill or leaves this many tokens, which a drafter reads ahead.
    pub min_last_chunk: usize,
    /// Steps that can be dispatched and unfinished at once.
    pub max_steps_in_flight: usize,
    /// Whether the worker saves only the checkpoints of [`Cache::take_checkpoints`](crate::Cache).
    /// Otherwise it finds each by itself, and saves it in the request's row.
    pub detached_checkpoints: bool,
}

impl Settings {
    /// An engine that runs one step at a time with no drafter, and keeps all that it computes.
    pub fn new(hash_size: usize) -> Self {
        Self {
            hash_size,
            hash_lookahead: 0,
            hits_inside_blocks: false,
            junctions_inside_blocks: false,
            retention: Retention::All,
            min_last_chunk: 0,
            max_steps_in_flight: 1,
            detached_checkpoints: false,
        }
    }
}

/// A checked description of a cache.
#[derive(Debug, Clone)]
pub struct Layout {
    pub(crate) num_blocks: usize,
    pub(crate) groups: Vec<Group>,
    pub(crate) settings: Settings,
    /// Every group ends a block at each multiple of this many tokens.
    pub(crate) common_boundary: usize,
    /// Hits end on a multiple of this many tokens.
    pub(crate) alignment: usize,
    /// The block size of the cached states, if there are any.
    pub(crate) state_size: Option<usize>,
    cramped_from: usize,
}

impl Layout {
    /// `num_blocks` blocks, the null block among them, which all `groups` draw from.
    pub fn new(num_blocks: usize, groups: Vec<Group>, settings: Settings) -> Result<Self> {
        ensure!(
            (1..=MAX_BLOCKS).contains(&num_blocks),
            InvalidArgument,
            "num_blocks must be from 1 to {MAX_BLOCKS}, got {num_blocks}"
        );
        ensure!(
            groups.len() <= MAX_GROUPS,
            InvalidArgument,
            "a cache has at most {MAX_GROUPS} groups, got {}",
            groups.len()
        );
        let sizes = groups.iter().map(|group| group.block_size);
        (sizes.chain([settings.hash_size])).try_for_each(check_block_size)?;
        (groups.iter()).try_for_each(|group| check_group(group, &settings))?;
        let common_boundary = common_boundary(&groups)?;
        settings.retention.check(common_boundary)?;
        let mut layout = Self {
            num_blocks,
            common_boundary,
            alignment: match settings.hits_inside_blocks {
                true => settings.hash_size,
                false => common_boundary,
            },
            state_size: state_size(&groups)?,
            cramped_from: usize::MAX,
            groups,
            settings,
        };
        if layout.state_size.is_some() {
            layout.cramped_from = layout.shortest_cramped();
        }
        Ok(layout)
    }

    /// One group of full-attention layers, with a hash for each block.
    pub fn dense(num_blocks: usize, block_size: usize) -> Result<Self> {
        let group = Group::new(LayerKind::FullAttention, block_size);
        Self::new(num_blocks, vec![group], Settings::new(block_size))
    }

    /// How many blocks there are, the null block among them.
    pub fn num_blocks(&self) -> usize {
        self.num_blocks
    }

    /// The groups, in the order of a request's rows.
    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    pub(crate) fn numbered_groups(&self) -> impl Iterator<Item = (u16, &Group)> + Clone {
        (0..u16::MAX).zip(&self.groups)
    }

    pub(crate) fn cached_groups(&self) -> impl Iterator<Item = (u16, &Group)> + Clone {
        self.numbered_groups().filter(|(_, group)| group.is_cached)
    }

    /// The last position at or before `num_tokens` where a hit can end.
    pub(crate) fn align_down(&self, num_tokens: usize) -> usize {
        floor_to(num_tokens, self.alignment)
    }

    /// The last position at or before `num_tokens` where a hit can end, and a block of
    /// `block_size` does.
    pub(crate) fn last_boundary(&self, num_tokens: usize, block_size: usize) -> usize {
        floor_to(num_tokens, self.alignment.max(block_size))
    }

    /// The longest hit that a request of `length` tokens can have: it computes its last token,
    /// and its last hash needs the tokens ahead.
    pub(crate) fn longest_reusable(&self, length: usize) -> usize {
        self.align_down(length.saturating_sub(self.settings.hash_lookahead.max(1)))
    }

    /// Whether a request of `length` tokens could run short of blocks with the pool to itself.
    ///
    /// An engine sizes its pool for what a request must hold. So a cramped request goes without
    /// all that takes more: a state held for its next turn, copies of blocks, and a second chunk
    /// in flight. Otherwise it could preempt itself for ever.
    pub(crate) fn is_cramped(&self, length: usize) -> bool {
        length >= self.cramped_from
    }

    /// The pool, null block included, in which a lone request of `length` tokens is not cramped.
    pub fn blocks_to_serve(&self, length: usize) -> usize {
        // Besides one for a copy: the next block, or a state for the next turn and each step.
        let spare = |group: &Group| match group.is_state() {
            true => 1 + self.settings.max_steps_in_flight,
            false => 2,
        };
        let (whole, prompt) = (Step::prefill(0, length), Prompt::default());
        let peaks = self.groups.iter().map(|group| {
            let blocks = group.needed_by_step(&whole, &prompt).end;
            blocks.min(group.max_held.unwrap_or(blocks)) + spare(group)
        });
        1 + peaks.sum::<usize>()
    }

    fn shortest_cramped(&self) -> usize {
        let fits = |length| self.blocks_to_serve(length) <= self.num_blocks;
        // A binary search, bit by bit, for the first length that does not fit.
        let bits = (0..u32::BITS).rev().map(|bit| 1 << bit);
        bits.fold(0, |known, bit| match fits(known + bit - 1) {
            true => known + bit,
            false => known,
        })
    }
}

pub(crate) fn check_block_size(size: usize) -> Result<()> {
    ensure!(
        (1..=MAX_BLOCK_SIZE).contains(&size),
        InvalidArgument,
        "block_size must be from 1 to {MAX_BLOCK_SIZE}, got {size}"
    );
    Ok(())
}

fn check_group(group: &Group, settings: &Settings) -> Result<()> {
    let (kind, size, hash_size) = (group.kind, group.block_size, settings.hash_size);
    ensure!(
        !matches!(
            kind,
            LayerKind::ChunkedLocal { chunk: 0 }
                | LayerKind::State {
                    checkpoint_stride: Some(0),
                    ..
                }
        ),
        InvalidArgument,
        "{kind:?} has a size of 0"
    );
    if !group.is_cached {
        return Ok(());
    }
    ensure!(
        !matches!(kind, LayerKind::CrossAttention | LayerKind::Fixed { .. }),
        InvalidArgument,
        "{kind:?} cannot be cached"
    );
    ensure!(
        size.is_multiple_of(hash_size),
        InvalidArgument,
        "a block of {size} tokens does not end on a hash, which covers {hash_size}"
    );
    ensure!(
        !settings.hits_inside_blocks || size == hash_size || group.is_dense() || group.is_state(),
        InvalidArgument,
        "{kind:?} cannot serve a hit that ends inside a block"
    );
    Ok(())
}

/// Without caching no hit ends anywhere, and blocks can be as long as the longest request.
fn common_boundary(groups: &[Group]) -> Result<usize> {
    if !groups.iter().any(|group| group.is_cached) {
        return Ok(1);
    }
    let sizes = groups.iter().map(|group| group.block_size);
    let boundary = sizes.fold(1, |lcm, size| (lcm / gcd(lcm, size)).saturating_mul(size));
    ensure!(
        boundary <= MAX_BLOCK_SIZE,
        InvalidArgument,
        "the groups' blocks share no boundary within {MAX_BLOCK_SIZE} tokens"
    );
    Ok(boundary)
}

fn state_size(groups: &[Group]) -> Result<Option<usize>> {
    let states = groups.iter().filter(|it| it.is_cached && it.is_state());
    let mut sizes = states.map(|group| group.block_size);
    let first = sizes.next();
    ensure!(
        sizes.all(|size| Some(size) == first),
        InvalidArgument,
        "a chunk ends in one place, so all cached states must have the same block size"
    );
    Ok(first)
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
