//! One request's block table, which has a row of blocks for each group.

use std::mem;

use super::states::States;
use crate::config::{Group, Prompt, Step};
use crate::ids::{AdapterId, BlockId, GroupId, NULL_BLOCK, NodeId, ROOT};

#[derive(Default)]
pub struct Table {
    pub(super) name: String,
    pub rows: Vec<Row>,
    pub prompt: Prompt,
    pub adapter: Option<AdapterId>,
    /// Whether its blocks come from weights that have changed since, and so may not be published.
    pub is_stale: bool,
    /// Whether the request was [near the pool's capacity](crate::Layout) at its latest step.
    pub is_near_capacity: bool,
    /// The number of leading tokens that came from the cache.
    pub num_reused: usize,
    /// How many of those were loaded from a tier for it.
    pub num_loaded: usize,
    /// The number of leading tokens that are in the tree, the reused ones included.
    pub num_published: usize,
    /// The node of the published prefix. The table holds a reference to it.
    pub last_node: NodeId,
    /// The position of the furthest recurrent state that the request has published, or 0.
    pub last_state: usize,
    /// Whether the engine has evicted any block by id while the request ran.
    pub has_seen_eviction_by_id: bool,
    /// The request's detached checkpoints. The table holds no reference to their blocks.
    pub checkpoints: Vec<PastCheckpoint>,
}

pub struct PastCheckpoint {
    pub group: GroupId,
    pub position: usize,
    pub block: BlockId,
}

impl Table {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The blocks that the table holds a reference to.
    pub fn blocks(&self) -> impl Iterator<Item = BlockId> {
        self.rows.iter().flat_map(Row::in_use)
    }

    pub fn add_checkpoint(&mut self, group: GroupId, position: usize, block: BlockId) {
        self.checkpoints.push(PastCheckpoint {
            group,
            position,
            block,
        });
    }

    /// Empties the table but keeps its buffers.
    #[inline]
    pub(super) fn clear(&mut self) {
        for row in &mut self.rows {
            row.blocks.clear();
            (row.num_trimmed, row.num_speculative) = (0, 0);
            row.states.clear();
        }
        (self.num_reused, self.num_published, self.last_state) = (0, 0, 0);
        (self.last_node, self.has_seen_eviction_by_id) = (ROOT, false);
        (self.num_loaded, self.is_stale) = (0, false);
        self.checkpoints.clear();
    }
}

/// One request's blocks in one group.
#[derive(Default)]
pub struct Row {
    /// The block in each column. A column that the layers do not read has the null block.
    pub blocks: Vec<BlockId>,
    /// The row's length before the latest allocation, which is as much as the worker has of it.
    pub num_sent: usize,
    /// The column before which all outgrown blocks have been freed.
    pub num_trimmed: usize,
    /// The number of trailing columns that hold only the states after drafts.
    pub num_speculative: usize,
    pub states: States,
}

impl Row {
    pub fn in_use(&self) -> impl Iterator<Item = BlockId> {
        let blocks = self.blocks.iter().copied();
        blocks.filter(|&block| block != NULL_BLOCK)
    }

    /// The block that holds the end of the prefix of `position` tokens, if the row has one.
    #[inline]
    pub fn block_holding(&self, group: &Group, position: usize) -> Option<BlockId> {
        let column = match group.is_state() {
            true => self.states.column_holding(group, position)?,
            false => group.last_column(position),
        };
        Some(self.blocks[column]).filter(|&block| block != NULL_BLOCK)
    }

    /// The state block that `step` starts inside of, if there is one.
    #[inline]
    pub fn state_to_overwrite(&self, group: &Group, step: &Step) -> Option<BlockId> {
        let writes_state = group.is_state() && step.start < step.end;
        writes_state.then(|| self.blocks.get(group.column(step.start)).copied())?
    }

    /// Pads the row up to `column`, and then moves the first `num_moved` speculative blocks there.
    #[inline(never)]
    pub fn skip_to(&mut self, column: usize, num_moved: usize) {
        let first_speculative = self.blocks.len() - self.num_speculative;
        self.blocks.resize(column, NULL_BLOCK);
        for old in first_speculative..first_speculative + num_moved {
            let block = mem::replace(&mut self.blocks[old], NULL_BLOCK);
            self.blocks.push(block);
        }
    }
}
