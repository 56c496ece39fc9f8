//! Circular lists threaded through block ids, so that a block leaves its list in constant time.

use std::iter::successors;

use crate::ids::{BlockId, NULL_BLOCK};

#[derive(Clone, Copy, Default)]
struct Link {
    prev: BlockId,
    next: BlockId,
}

/// One list, known by its oldest block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct BlockList(BlockId);

impl BlockList {
    pub const EMPTY: Self = Self(NULL_BLOCK);

    pub fn oldest(self) -> Option<BlockId> {
        (self != Self::EMPTY).then_some(self.0)
    }
}

/// The links of any number of lists. A block is in at most one of them.
pub struct Links(Vec<Link>);

impl Links {
    pub fn new(num_blocks: usize) -> Self {
        Self(vec![Link::default(); num_blocks])
    }

    pub fn push(&mut self, list: &mut BlockList, block: BlockId) {
        let (prev, next) = match list.oldest() {
            Some(oldest) => (self.0[oldest as usize].prev, oldest),
            None => {
                *list = BlockList(block);
                (block, block)
            }
        };
        self.0[block as usize] = Link { prev, next };
        self.0[prev as usize].next = block;
        self.0[next as usize].prev = block;
    }

    pub fn push_oldest(&mut self, list: &mut BlockList, block: BlockId) {
        self.push(list, block);
        *list = BlockList(block);
    }

    pub fn remove(&mut self, list: &mut BlockList, block: BlockId) {
        let Link { prev, next } = self.0[block as usize];
        self.0[prev as usize].next = next;
        self.0[next as usize].prev = prev;
        if list.0 == block {
            *list = if next == block {
                BlockList::EMPTY
            } else {
                BlockList(next)
            };
        }
    }

    /// Adds `block` just before `next`, which is in the list.
    pub fn insert_before(&mut self, list: &mut BlockList, next: BlockId, block: BlockId) {
        self.push(&mut BlockList(next), block);
        if list.0 == next {
            *list = BlockList(block);
        }
    }

    /// Gives `new` the place of `old`.
    pub fn replace(&mut self, list: &mut BlockList, old: BlockId, new: BlockId) {
        self.insert_before(list, old, new);
        self.remove(list, old);
    }

    /// The list's blocks, newest first.
    pub fn iter_newest(&self, list: BlockList) -> impl Iterator<Item = BlockId> {
        let before = |block: BlockId| self.0[block as usize].prev;
        successors(list.oldest().map(before), move |&block| {
            (block != list.0).then(|| before(block))
        })
    }

    /// The list's blocks, oldest first. The walk is bounded, so that a broken list cannot hang a
    /// check.
    pub fn iter(&self, list: BlockList) -> impl Iterator<Item = BlockId> {
        successors(list.oldest(), move |&block| {
            Some(self.0[block as usize].next).filter(|&next| next != list.0)
        })
        .take(self.0.len())
    }
}
