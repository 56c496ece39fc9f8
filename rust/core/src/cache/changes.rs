//! A journal of what lookups can find, from which a router keeps its own index.
//!
//! It follows prefixes, not blocks. So a second copy, a merge and a state that moves leave no entry.

use std::mem;

use super::Cache;
use crate::BlockHash;

/// One entry of the journal.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    /// A prefix of the request that was published has its first block in a group.
    Stored {
        /// Which group.
        group: u16,
        /// The prefix's length.
        position: usize,
    },
    /// A prefix has lost its last block in a group.
    Removed {
        /// Which group.
        group: u16,
        /// The prefix's hash.
        hash: BlockHash,
    },
    /// The cache was reset.
    Cleared,
}

impl Cache {
    /// Starts the journal.
    pub fn record_changes(&mut self) {
        self.pool.tree.journal.get_or_insert_default();
    }

    /// The changes since the last call. They name no request, so take them after each call that
    /// can publish.
    pub fn take_changes(&mut self) -> Vec<Change> {
        let journal = self.pool.tree.journal.as_mut();
        journal.map(mem::take).unwrap_or_default()
    }
}
