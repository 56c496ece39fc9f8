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
pub struct Ring(BlockId);

impl Ring {
    pub const EMPTY: Self = Self(NULL_BLOCK);

    pub fn oldest(self) -> Option<BlockId> {
        (self != Self::EMPTY).then_some(self.0)
    }
}

/// The links of any number of rings. A block is in at most one of them.
pub struct Links(Vec<Link>);

impl Links {
    pub fn new(num_blocks: usize) -> Self {
        Self(vec![Link::default(); num_blocks])
    }

    pub fn push(&mut self, ring: &mut Ring, block: BlockId) {
        let (prev, next) = match ring.oldest() {
            Some(oldest) => (self.0[oldest as usize].prev, oldest),
            None => {
                *ring = Ring(block);
                (block, block)
            }
        };
        self.0[block as usize] = Link { prev, next };
        self.0[prev as usize].next = block;
        self.0[next as usize].prev = block;
    }

    pub fn push_oldest(&mut self, ring: &mut Ring, block: BlockId) {
        self.push(ring, block);
        *ring = Ring(block);
    }

    pub fn remove(&mut self, ring: &mut Ring, block: BlockId) {
        let Link { prev, next } = self.0[block as usize];
        self.0[prev as usize].next = next;
        self.0[next as usize].prev = prev;
        if ring.0 == block {
            *ring = if next == block {
                Ring::EMPTY
            } else {
                Ring(next)
            };
        }
    }

    /// Adds `block` just before `next`, which is in the ring.
    pub fn insert_before(&mut self, ring: &mut Ring, next: BlockId, block: BlockId) {
        self.push(&mut Ring(next), block);
        if ring.0 == next {
            *ring = Ring(block);
        }
    }

    /// Gives `new` the place of `old`.
    pub fn replace(&mut self, ring: &mut Ring, old: BlockId, new: BlockId) {
        self.insert_before(ring, old, new);
        self.remove(ring, old);
    }

    /// The ring's blocks, oldest first. The walk is bounded, so that a broken ring cannot hang a
    /// check.
    pub fn iter(&self, ring: Ring) -> impl Iterator<Item = BlockId> {
        successors(ring.oldest(), move |&block| {
            Some(self.0[block as usize].next).filter(|&next| next != ring.0)
        })
        .take(self.0.len())
    }
}
