//! The shape of a cache: how many blocks it has, and which groups of layers share them.

use super::kinds::{Group, LayerKind};
use super::settings::{Settings, StateRetention};
use super::step::{Prompt, Step, floor_to};
use super::tiers::{Tier, TierIds};
use crate::error::{Result, ensure};
use crate::ids::GroupId;

const MAX_BLOCKS: usize = 1 << 26;
const MAX_BLOCK_SIZE: usize = u32::MAX as usize;
const MAX_GROUPS: usize = GroupId::MAX as usize;

/// A checked description of a cache.
#[derive(Debug, Clone)]
pub struct Layout {
    pub(crate) num_blocks: usize,
    pub(crate) tiers: TierIds,
    pub(crate) groups: Vec<Group>,
    pub(crate) settings: Settings,
    /// Every group ends a block at each multiple of this many tokens.
    pub(crate) common_boundary: usize,
    /// Hits end on a multiple of this many tokens.
    pub(crate) alignment: usize,
    /// The block size of the cached states, if there are any.
    pub(crate) state_block_size: Option<usize>,
    /// The tokens whose full attention takes as much memory as one checkpoint, or 0 if a hit needs
    /// no checkpoint.
    pub(crate) checkpoint_size: usize,
    /// The shortest request that is [near the pool's capacity](Self::is_near_capacity).
    near_capacity_from: usize,
}

impl Layout {
    /// A pool of `num_blocks` blocks, the null block among them, which all `groups` share.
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
        (sizes.chain([settings.hash_block_size])).try_for_each(check_block_size)?;
        (groups.iter()).try_for_each(|group| check_group(group, &settings))?;
        let common_boundary = common_boundary(&groups)?;
        check_retention(settings.retention, common_boundary)?;
        let mut layout = Self {
            num_blocks,
            tiers: TierIds::new(num_blocks),
            common_boundary,
            alignment: match settings.partial_hash_hits {
                true => settings.hash_block_size,
                false => common_boundary,
            },
            state_block_size: state_block_size(&groups)?,
            checkpoint_size: 0,
            near_capacity_from: usize::MAX,
            groups,
            settings,
        };
        layout.checkpoint_size = layout.tokens_in(layout.blocks_per_checkpoint());
        if layout.state_block_size.is_some() {
            layout.near_capacity_from = layout.shortest_near_capacity();
        }
        Ok(layout)
    }

    /// A pool for one group of full-attention layers, with a hash for each block.
    pub fn dense(num_blocks: usize, block_size: usize) -> Result<Self> {
        let group = Group::new(LayerKind::FullAttention, block_size);
        Self::new(num_blocks, vec![group], Settings::new(block_size))
    }

    /// The same layout with a tier of this many blocks. With 0, it does not have that tier.
    pub fn with_tier(mut self, tier: Tier, num_blocks: usize) -> Result<Self> {
        ensure!(
            num_blocks <= MAX_BLOCKS,
            InvalidArgument,
            "a tier has at most {MAX_BLOCKS} blocks, got {num_blocks}"
        );
        self.tiers.set_capacity(tier, num_blocks);
        Ok(self)
    }

    /// Whether there is any tier below the device.
    pub fn has_tiers(&self) -> bool {
        !self.tiers.all().is_empty()
    }

    /// How many blocks the device and the tiers have together.
    pub(crate) fn total_blocks(&self) -> usize {
        self.tiers.all().end as usize
    }

    /// How many blocks the device has, the null block among them.
    pub fn num_blocks(&self) -> usize {
        self.num_blocks
    }

    /// The groups, in the order of a request's rows.
    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    #[inline]
    pub(crate) fn group(&self, id: GroupId) -> &Group {
        &self.groups[id as usize]
    }

    pub(crate) fn numbered_groups(&self) -> impl Iterator<Item = (GroupId, &Group)> + Clone {
        (0..GroupId::MAX).zip(&self.groups)
    }

    pub(crate) fn cached_groups(&self) -> impl Iterator<Item = (GroupId, &Group)> + Clone {
        self.numbered_groups().filter(|(_, group)| group.is_cached)
    }

    /// The number of whole hashes in `num_tokens` tokens, which is their prefix's depth in the
    /// tree.
    #[inline]
    pub(crate) fn depth_of(&self, num_tokens: usize) -> usize {
        num_tokens / self.settings.hash_block_size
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

    /// The tokens whose full attention fits in this many blocks. A model that has none counts as if
    /// it had one group of it.
    pub(crate) fn tokens_in(&self, num_blocks: usize) -> usize {
        let dense = self.cached_groups().filter(|(_, it)| it.is_dense());
        let per_boundary = dense.map(|(_, it)| self.common_boundary / it.block_size);
        num_blocks.saturating_mul(self.common_boundary) / per_boundary.sum::<usize>().max(1)
    }

    /// The groups whose blocks make up a checkpoint.
    pub(crate) fn checkpoint_groups(&self) -> impl Iterator<Item = (GroupId, &Group)> + Clone {
        self.cached_groups()
            .filter(|(_, it)| it.is_state() || it.lookback().is_some())
    }

    fn blocks_per_checkpoint(&self) -> usize {
        let groups = self.checkpoint_groups();
        let each = groups.map(|(_, group)| group.blocks_for(group.lookback().unwrap_or(1)));
        each.fold(0, usize::saturating_add)
    }

    /// The position of the last state that a prefill of `length` tokens publishes, or 0.
    pub fn last_prefill_state(&self, length: usize) -> usize {
        (self.state_block_size).map_or(0, |_| self.longest_reusable(length))
    }

    /// Whether a request of `length` tokens could run short of blocks with the pool to itself.
    ///
    /// An engine sizes its pool for what a request must have. So a request near the pool's capacity
    /// goes without all that takes more: a state for its next turn, copies of blocks, and a second
    /// chunk in flight. Otherwise it could preempt itself for ever.
    pub(crate) fn is_near_capacity(&self, length: usize) -> bool {
        length >= self.near_capacity_from
    }

    /// The smallest pool, null block included, in which a lone request of `length` tokens runs
    /// as it would in any larger one.
    pub fn blocks_to_serve(&self, length: usize) -> usize {
        // Each group needs a spare block for a copy. Attention also needs its next block, and a
        // state needs one for the next turn and one for each further step in flight.
        let spare = |group: &Group| match group.is_state() {
            true => 1 + self.settings.max_steps_in_flight,
            false => 2,
        };
        1 + self.peak_blocks(length) + self.groups.iter().map(spare).sum::<usize>()
    }

    /// The most blocks that a request of `length` tokens must have at once.
    pub(crate) fn peak_blocks(&self, length: usize) -> usize {
        let (whole, prompt) = (Step::prefill(0, length), Prompt::default());
        let peaks = self.groups.iter().map(|group| {
            let blocks = group.needed_by_step(&whole, &prompt).end;
            blocks.min(group.max_blocks_per_request.unwrap_or(blocks))
        });
        peaks.sum()
    }

    /// The blocks that full attention takes for this many tokens.
    pub(crate) fn blocks_for(&self, num_tokens: usize) -> usize {
        let dense = self.groups.iter().filter(|it| it.is_dense());
        dense.map(|it| it.blocks_for(num_tokens)).sum()
    }

    fn shortest_near_capacity(&self) -> usize {
        let fits = |length| self.blocks_to_serve(length) <= self.num_blocks;
        // A binary search, bit by bit, for the first length that does not fit.
        let bits = (0..u32::BITS).rev().map(|bit| 1 << bit);
        bits.fold(0, |known, bit| match fits(known + bit - 1) {
            true => known + bit,
            false => known,
        })
    }
}

fn check_block_size(size: usize) -> Result<()> {
    ensure!(
        (1..=MAX_BLOCK_SIZE).contains(&size),
        InvalidArgument,
        "block_size must be from 1 to {MAX_BLOCK_SIZE}, got {size}"
    );
    Ok(())
}

fn check_group(group: &Group, settings: &Settings) -> Result<()> {
    let (kind, size, hash_block_size) = (group.kind, group.block_size, settings.hash_block_size);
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
        size.is_multiple_of(hash_block_size),
        InvalidArgument,
        "a block of {size} tokens does not end on a hash, which covers {hash_block_size}"
    );
    ensure!(
        !settings.partial_hash_hits
            || size == hash_block_size
            || group.is_dense()
            || group.is_state(),
        InvalidArgument,
        "{kind:?} cannot serve a hit that ends inside a block"
    );
    Ok(())
}

/// The least common multiple of the block sizes. Without caching it is 1, since no hit ends
/// anywhere, and blocks can be as long as the longest request.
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

fn state_block_size(groups: &[Group]) -> Result<Option<usize>> {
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

fn check_retention(retention: StateRetention, common_boundary: usize) -> Result<()> {
    if let StateRetention::Every(interval) = retention {
        ensure!(
            interval > 0 && interval.is_multiple_of(common_boundary),
            InvalidArgument,
            "the retention interval must be a multiple of the {common_boundary} tokens after \
             which every group ends a block, got {interval}"
        );
    }
    Ok(())
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
