//! Detached checkpoints: states that the worker saves from inside a chunk, to blocks in no row.
//!
//! Under [`Settings::detached_checkpoints`](crate::Settings) the worker saves only what it is told
//! to. So a checkpoint can be published only while its order waits for the step, and an order that
//! is called off unpublishes it.

use std::mem;

use super::Cache;
use crate::tree::Key;
use crate::{BlockId, Detached, Step};

/// An order to save a state. It holds a reference to its block.
pub(super) struct Order {
    place: usize,
    group: u16,
    position: usize,
    offset: usize,
    pub block: BlockId,
}

/// Checkpoints for the worker to save.
#[derive(Debug)]
pub struct Checkpoints {
    /// For each: its request, its group, its offset into the request's chunk, and its block.
    pub orders: Vec<(String, u16, usize, BlockId)>,
    /// Keeps the blocks from being handed out. [`Cache::release`] it once nothing can overtake
    /// the step.
    pub hold: Detached,
}

impl Cache {
    /// The checkpoints of the step being built, if any. The step must carry them to the worker.
    pub fn take_checkpoints(&mut self) -> Option<Checkpoints> {
        if self.orders.checkpoints.is_empty() {
            return None;
        }
        let taken = mem::take(&mut self.orders.checkpoints);
        let hold = self.tables.hold(taken.iter().rev().map(|it| it.block));
        let named = |it: &Order| {
            let request = self.tables[it.place].name().to_owned();
            (request, it.group, it.offset, it.block)
        };
        let orders = taken.iter().map(named).collect();
        Some(Checkpoints { orders, hold })
    }

    /// Takes a block for each of the step's checkpoints. The caller has counted them.
    #[inline(never)]
    pub(super) fn order_checkpoints(&mut self, place: usize, step: &Step) {
        for (id, group) in self.layout.numbered_groups() {
            let table = &mut self.tables[place];
            if let Some(position) = self.layout.detached_checkpoint(group, step, &table.prompt) {
                let block = self.pool.take();
                table.checkpoints.push((id, position, block));
                self.orders.checkpoints.push(Order {
                    place,
                    group: id,
                    position,
                    offset: position - step.start,
                    block,
                });
            }
        }
    }

    /// The block to which the step being built saves this state of a request.
    pub(super) fn checkpoint_at(
        &self,
        place: usize,
        group: u16,
        position: usize,
    ) -> Option<BlockId> {
        let mut orders = self.orders.checkpoints.iter();
        let order = orders.find(|it| (it.place, it.group, it.position) == (place, group, position));
        order.map(|it| it.block)
    }

    /// Calls off a request's orders past `num_written`, because their chunk will not run.
    #[inline]
    pub(super) fn cancel_checkpoints(&mut self, place: usize, num_written: usize) {
        self.orders.checkpoints.retain(|it| {
            let is_cancelled = it.place == place && it.position > num_written;
            if is_cancelled {
                self.pool.unpublish(it.block);
                self.pool.put(it.block);
            }
            !is_cancelled
        });
    }

    /// The position and block of each checkpoint of a request that lookups still find.
    ///
    /// The request holds none of these blocks, so each is checked against its key.
    pub(super) fn published_checkpoints(
        &self,
        place: usize,
    ) -> impl Iterator<Item = (usize, BlockId)> {
        let table = &self.tables[place];
        let is_published = move |&&(group, position, block): &&(u16, usize, BlockId)| {
            let key = || Key {
                node: self.node_at(table, position),
                group,
            };
            position <= table.num_published
                && (self.pool.keys(block)).is_some_and(|keys| keys.last_key() == key())
        };
        let published = table.checkpoints.iter().filter(is_published);
        published.map(|&(_, position, block)| (position, block))
    }
}
