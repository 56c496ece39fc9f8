//! Miss attribution: the cause of each prompt token that an admitted request did not hit.

use std::mem;

use hashbrown::HashSet;

use super::ghost_index::fingerprint;
use crate::chain::BlockHash;

/// The number of tokens that admitted requests did not find cached, by cause.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Misses {
    /// Tokens that no request in the history had.
    pub never_seen: u64,
    /// Tokens that were cached once.
    pub evicted: u64,
    /// Tokens that full attention had, but with no state or window to start from.
    pub state_missing: u64,
    /// Tokens that were evicted because an elastic pool gave their memory away.
    pub given_away: u64,
    /// Tokens past the last position where a hit can end.
    pub unaligned_tail: u64,
}

/// The prefixes whose blocks an elastic pool has given away: between one and two pools of them.
pub struct GivenAway {
    latest: HashSet<u64>,
    earlier: HashSet<u64>,
    num_blocks: usize,
}

impl GivenAway {
    pub fn new(num_blocks: usize) -> Self {
        Self {
            latest: HashSet::new(),
            earlier: HashSet::new(),
            num_blocks,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.latest.is_empty() && self.earlier.is_empty()
    }

    pub fn insert(&mut self, hash: &BlockHash) {
        if self.latest.len() >= self.num_blocks {
            self.earlier = mem::take(&mut self.latest);
        }
        self.latest.insert(fingerprint(hash));
    }

    /// Forgets a prefix that is being computed again, and returns whether it was given away.
    pub fn remove(&mut self, hash: &BlockHash) -> bool {
        let print = fingerprint(hash);
        self.latest.remove(&print) | self.earlier.remove(&print)
    }
}
