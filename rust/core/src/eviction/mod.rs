//! Which cached block to give up when the pool has no free one.
//!
//! A policy only chooses. The pool does the evicting, so no policy can leave a stale hash.

mod adaptive;

pub use adaptive::{Adaptive, Shelf};

use crate::BlockId;
use crate::ring::{Links, Ring};

/// How a cache chooses what to evict.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Eviction {
    /// The block that has been idle longest, and so the tail of a prefix before its head.
    Lru,
    /// The block that promises the fewest hits for the time that it would stay.
    Adaptive,
}

/// An order over the idle blocks: those that are cached and that no request holds.
pub enum Policy {
    Lru(Links, Ring),
    Adaptive(Box<Adaptive>),
}

impl Policy {
    pub fn new(eviction: Eviction, num_blocks: usize) -> Self {
        match eviction {
            Eviction::Lru => Self::Lru(Links::new(num_blocks), Ring::EMPTY),
            Eviction::Adaptive => Self::Adaptive(Box::new(Adaptive::new(num_blocks))),
        }
    }

    #[inline]
    pub fn adaptive(&mut self) -> Option<&mut Adaptive> {
        match self {
            Self::Lru(..) => None,
            Self::Adaptive(adaptive) => Some(adaptive),
        }
    }

    #[inline]
    pub fn is_adaptive(&self) -> bool {
        matches!(self, Self::Adaptive(_))
    }

    /// `block` has become idle. A request's blocks arrive last to first.
    #[inline(never)]
    pub fn insert(&mut self, block: BlockId) {
        match self {
            Self::Lru(links, idle) => links.push(idle, block),
            Self::Adaptive(adaptive) => adaptive.insert(block),
        }
    }

    /// `block` is idle no longer: it was hit or evicted.
    #[inline(never)]
    pub fn remove(&mut self, block: BlockId) {
        match self {
            Self::Lru(links, idle) => links.remove(idle, block),
            Self::Adaptive(adaptive) => adaptive.remove(block),
        }
    }

    /// `block`, which is idle, is unlikely to be hit again.
    pub fn demote(&mut self, block: BlockId) {
        match self {
            Self::Lru(links, idle) => {
                links.remove(idle, block);
                links.push_oldest(idle, block);
            }
            Self::Adaptive(adaptive) => adaptive.demote(block),
        }
    }

    /// The idle block to evict next, of those that are not parked.
    pub fn victim(&mut self) -> Option<BlockId> {
        match self {
            Self::Lru(_, idle) => idle.oldest(),
            Self::Adaptive(adaptive) => adaptive.victim(),
        }
    }

    /// Every idle block, the least valued first.
    pub fn blocks(&self) -> Vec<BlockId> {
        match self {
            Self::Lru(links, idle) => links.iter(*idle).collect(),
            Self::Adaptive(adaptive) => adaptive.blocks(),
        }
    }
}
