//! What the step being built needs from the worker, and what it offers to a KV connector.

use crate::ids::{BlockId, GroupId, Key};
use crate::requests::TableId;

/// A copy of a whole block, which the worker makes before the step runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub struct BlockCopy {
    pub source: BlockId,
    pub destination: BlockId,
}

/// A recurrent state that the worker saves from inside a chunk, to a block that is in no row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Checkpoint {
    /// The state's group.
    pub group: GroupId,
    /// How many of the chunk's tokens come before the state.
    pub offset: usize,
    /// The block to save it to.
    pub block: BlockId,
}

/// A block with a request's state after exactly `position` tokens, once the step has run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the summary says it")]
pub struct SavedState {
    pub group: GroupId,
    pub block: BlockId,
    pub position: usize,
}

pub struct PendingCheckpoint {
    pub table: TableId,
    pub position: usize,
    pub checkpoint: Checkpoint,
}

/// The operations that the engine has not yet taken. The worker zeroes first, and then copies.
#[derive(Default)]
pub struct PendingOps {
    pub to_zero: Vec<BlockId>,
    /// Each copy holds a reference to both its blocks.
    pub copies: Vec<BlockCopy>,
    /// Each checkpoint holds a reference to its block.
    pub checkpoints: Vec<PendingCheckpoint>,
}

impl PendingOps {
    /// The blocks that the operations hold a reference to.
    pub fn blocks(&self) -> impl Iterator<Item = BlockId> {
        let copied = (self.copies.iter()).flat_map(|copy| [copy.source, copy.destination]);
        copied.chain(self.checkpoints.iter().map(|due| due.checkpoint.block))
    }
}

/// A published state that a connector may want to copy out of the cache.
pub struct Offer {
    pub table: TableId,
    pub key: Key,
    pub state: SavedState,
}

/// The offers that a connector has not yet taken. Without a connector, none is recorded.
#[derive(Default)]
pub struct Offers(Option<Vec<Offer>>);

impl Offers {
    pub fn enable(&mut self) {
        self.0 = Some(Vec::new());
    }

    #[inline]
    pub fn add(&mut self, table: TableId, key: Key, block: BlockId, position: usize) {
        if let Some(offers) = &mut self.0 {
            let state = SavedState {
                group: key.group,
                block,
                position,
            };
            offers.push(Offer { table, key, state });
        }
    }

    #[inline]
    pub fn remove_those_of(&mut self, table: TableId) {
        if let Some(offers) = &mut self.0 {
            offers.retain(|it| it.table != table);
        }
    }

    pub fn take(&mut self) -> Vec<Offer> {
        self.0.as_mut().map(std::mem::take).unwrap_or_default()
    }
}
