//! Detached checkpoints: states that the worker saves from inside a chunk, to blocks in no row.
//!
//! Under [`Settings::detached_checkpoints`](crate::Settings) the worker saves only what it is told
//! to. So a checkpoint can be published only while it is pending, and cancelling it unpublishes it.

use super::state::Cache;
use crate::config::Step;
use crate::ids::{BlockId, GroupId, Key};
use crate::requests::TableId;
use crate::worker_ops::{Checkpoint, PendingCheckpoint};

impl Cache {
    /// Allocates a block for each of the step's checkpoints. The caller has counted them.
    #[inline(never)]
    pub(super) fn allocate_checkpoints(&mut self, id: TableId, step: &Step) {
        let table = &mut self.tables[id];
        for (group, rule) in self.layout.numbered_groups() {
            if let Some(position) = self.layout.detached_checkpoint(rule, step, &table.prompt) {
                let (block, offset) = (self.pool.alloc(), position - step.start);
                table.add_checkpoint(group, position, block);
                self.pending.checkpoints.push(PendingCheckpoint {
                    table: id,
                    position,
                    checkpoint: Checkpoint {
                        group,
                        offset,
                        block,
                    },
                });
            }
        }
    }

    /// The block to which the step being built saves this state of a request, if it does.
    pub(super) fn pending_checkpoint(
        &self,
        id: TableId,
        group: GroupId,
        position: usize,
    ) -> Option<BlockId> {
        let mut pending = self.pending.checkpoints.iter();
        let found = pending
            .find(|it| (it.table, it.checkpoint.group, it.position) == (id, group, position));
        found.map(|it| it.checkpoint.block)
    }

    /// Cancels a request's pending checkpoints past `num_written`, because their chunk will not
    /// run.
    #[inline]
    pub(super) fn cancel_checkpoints(&mut self, id: TableId, num_written: usize) {
        self.pending.checkpoints.retain(|it| {
            let is_cancelled = it.table == id && it.position > num_written;
            if is_cancelled {
                self.pool.unpublish(it.checkpoint.block);
                self.pool.decref(it.checkpoint.block);
            }
            !is_cancelled
        });
    }

    /// The position and block of each of a request's checkpoints that lookups still find.
    ///
    /// The request holds no reference to these blocks, so each is checked against its key.
    pub(super) fn published_checkpoints(
        &self,
        id: TableId,
    ) -> impl Iterator<Item = (usize, BlockId)> {
        let table = &self.tables[id];
        let published = table.checkpoints.iter().filter(move |it| {
            let key = || Key {
                node: self.node_at(table, it.position),
                group: it.group,
            };
            it.position <= table.num_published
                && (self.pool.blocks().keys(it.block)).is_some_and(|keys| keys.longest() == key())
        });
        published.map(|it| (it.position, it.block))
    }
}
