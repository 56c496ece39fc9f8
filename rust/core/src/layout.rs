//! The shape of a cache: how many blocks it has, and which groups of layers share them.

use crate::Result;
use crate::error::ensure;

const MAX_BLOCKS: usize = 1 << 26;
const MAX_BLOCK_SIZE: usize = u32::MAX as usize;
const MAX_GROUPS: usize = u16::MAX as usize;

/// What a group's layers keep, and so what a hit needs from them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LayerKind {
    /// Reads every earlier token, so a hit needs every block from the first.
    FullAttention,
}

/// Layers that share one block table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Group {
    /// The rule that these layers follow.
    pub kind: LayerKind,
    /// Tokens in one block.
    pub block_size: usize,
}

impl Group {
    /// How many blocks hold `num_tokens` tokens.
    pub(crate) fn blocks_for(&self, num_tokens: usize) -> usize {
        // Every step of every request comes here, and a division is its slowest instruction.
        if self.block_size.is_power_of_two() {
            let has_tail = num_tokens & (self.block_size - 1) != 0;
            return (num_tokens >> self.block_size.trailing_zeros()) + usize::from(has_tail);
        }
        num_tokens.div_ceil(self.block_size)
    }

    /// The longest hit of at most `limit` tokens that this group can serve, given which of a
    /// request's blocks are cached.
    pub(crate) fn longest_hit(&self, limit: usize, is_cached: impl Fn(usize) -> bool) -> usize {
        let blocks = 0..limit / self.block_size;
        match self.kind {
            LayerKind::FullAttention => {
                blocks.take_while(|&index| is_cached(index)).count() * self.block_size
            }
        }
    }
}

/// A checked description of a cache.
#[derive(Debug, Clone)]
pub struct Layout {
    pub(crate) num_blocks: usize,
    pub(crate) groups: Vec<Group>,
    /// Tokens that one hash adds to the one before it.
    pub(crate) hash_size: usize,
    /// Hits end on a multiple of this many tokens, where every group ends a block.
    pub(crate) alignment: usize,
}

impl Layout {
    /// `num_blocks` blocks, the null block among them, which all `groups` draw from. Requests
    /// bring one hash for every `hash_size` tokens.
    pub fn new(num_blocks: usize, groups: Vec<Group>, hash_size: usize) -> Result<Self> {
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
        let mut alignment = 1;
        for size in groups
            .iter()
            .map(|group| group.block_size)
            .chain([hash_size])
        {
            ensure!(
                (1..=MAX_BLOCK_SIZE).contains(&size),
                InvalidArgument,
                "block_size must be from 1 to {MAX_BLOCK_SIZE}, got {size}"
            );
            ensure!(
                size.is_multiple_of(hash_size),
                InvalidArgument,
                "a block of {size} tokens does not end on a hash, which covers {hash_size}"
            );
            alignment = (alignment / gcd(alignment, size)).saturating_mul(size);
        }
        ensure!(
            alignment <= MAX_BLOCK_SIZE,
            InvalidArgument,
            "the groups' blocks share no boundary within {MAX_BLOCK_SIZE} tokens"
        );
        Ok(Self {
            num_blocks,
            groups,
            hash_size,
            alignment,
        })
    }

    /// One group of full-attention layers, with a hash for each block.
    pub fn dense(num_blocks: usize, block_size: usize) -> Result<Self> {
        let kind = LayerKind::FullAttention;
        Self::new(num_blocks, vec![Group { kind, block_size }], block_size)
    }

    /// How many blocks there are, the null block among them.
    pub fn num_blocks(&self) -> usize {
        self.num_blocks
    }

    /// The groups, in the order of a request's tables.
    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    pub(crate) fn numbered_groups(&self) -> impl Iterator<Item = (u16, &Group)> {
        (0..u16::MAX).zip(&self.groups)
    }

    /// The last position at or before `num_tokens` where a hit can end.
    pub(crate) fn align_down(&self, num_tokens: usize) -> usize {
        num_tokens - num_tokens % self.alignment
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
