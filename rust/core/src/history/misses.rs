//! Miss attribution: the cause of each prompt token that a request did not hit at its start.

use std::mem;

use hashbrown::HashMap;

use super::ghost_index::fingerprint;
use crate::chain::BlockHash;

/// The number of tokens that requests did not find cached at their start, by cause.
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
    /// Tokens that the device lost before a tier had a copy.
    pub not_stored: u64,
    /// Tokens that a tier had, but that were not loaded.
    pub not_loaded: u64,
    /// Tokens past the last position where a hit can end.
    pub unaligned_tail: u64,
}

/// A reason to evict a block, other than that the policy valued it least in a full cache.
#[derive(Debug, Clone, Copy)]
pub enum Loss {
    GivenAway,
    NotStored,
}

/// The prefixes that were lost for such a reason: between one and two pools of them.
pub struct Losses {
    latest: HashMap<u64, Loss>,
    earlier: HashMap<u64, Loss>,
    num_blocks: usize,
}

impl Losses {
    pub fn new(num_blocks: usize) -> Self {
        Self {
            latest: HashMap::new(),
            earlier: HashMap::new(),
            num_blocks,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.latest.is_empty() && self.earlier.is_empty()
    }

    pub fn insert(&mut self, hash: &BlockHash, loss: Loss) {
        if self.latest.len() >= self.num_blocks {
            self.earlier = mem::take(&mut self.latest);
        }
        self.latest.insert(fingerprint(hash), loss);
    }

    /// Forgets a prefix that is being computed again, and returns how it was lost, if it was.
    pub fn remove(&mut self, hash: &BlockHash) -> Option<Loss> {
        let print = fingerprint(hash);
        self.latest.remove(&print).or(self.earlier.remove(&print))
    }
}
