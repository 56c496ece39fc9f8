//! Which cached block to give up when the pool has no free one.

use crate::BlockId;
use crate::ring::{Links, Ring};

/// How a cache chooses what to evict.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Eviction {
    /// The block that has been idle longest.
    Lru,
    /// The block that promises the fewest hits.
    Adaptive,
}

/// An order over the idle blocks: those that are cached and that no request holds.
///
/// A policy only chooses. The pool does the evicting, so no policy can leave a stale hash.
pub trait EvictionPolicy: Send + Sync {
    /// `block` has become idle. A request's blocks arrive last to first.
    fn insert(&mut self, block: BlockId);

    /// `block` is idle no longer: it was hit or evicted.
    fn remove(&mut self, block: BlockId);

    /// `block`, which is idle, is unlikely to be hit again.
    fn demote(&mut self, block: BlockId);

    /// The idle block to evict next.
    fn victim(&mut self) -> Option<BlockId>;

    /// Every block that the policy knows of, the next victim first.
    fn blocks(&self) -> Vec<BlockId>;
}

/// Evicts the block that has been idle longest, and so the tail of a prefix before its head.
pub struct Lru {
    links: Links,
    idle: Ring,
}

impl Lru {
    /// A policy for the block ids below `num_blocks`.
    pub fn new(num_blocks: usize) -> Self {
        Self {
            links: Links::new(num_blocks),
            idle: Ring::EMPTY,
        }
    }
}

impl EvictionPolicy for Lru {
    fn insert(&mut self, block: BlockId) {
        self.links.push(&mut self.idle, block);
    }

    fn remove(&mut self, block: BlockId) {
        self.links.remove(&mut self.idle, block);
    }

    fn demote(&mut self, block: BlockId) {
        self.remove(block);
        self.links.push_oldest(&mut self.idle, block);
    }

    fn victim(&mut self) -> Option<BlockId> {
        self.idle.oldest()
    }

    fn blocks(&self) -> Vec<BlockId> {
        self.links.iter(self.idle).collect()
    }
}
