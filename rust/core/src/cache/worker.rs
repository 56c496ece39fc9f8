//! Handing the step's pending operations to the engine, which sends them to the worker.

use std::mem;

use super::free::DeferredFree;
use super::state::Cache;
use crate::error::Result;
use crate::ids::{BlockId, NULL_BLOCK};
use crate::tiers::Tiers;
use crate::worker_ops::{BlockCopy, Checkpoint};

/// What the worker must do besides running the step, from [`Cache::worker_ops`].
///
/// Copies and checkpoints come with a [`DeferredFree`], which keeps their blocks from being
/// allocated. Finish it once no later write can overtake the step.
pub struct WorkerOps<'a>(&'a mut Cache);

impl Cache {
    /// The operations that the step being built needs from the worker.
    pub fn worker_ops(&mut self) -> WorkerOps<'_> {
        WorkerOps(self)
    }

    /// Answers the step being built, which runs one request, as workers that take no time would.
    pub fn answer_at_once(&mut self, request: &str) -> Result<()> {
        if let Some((_, blocks)) = self.worker_ops().take_copies() {
            self.finish_free(blocks);
        }
        if let Some((_, blocks)) = self.worker_ops().take_checkpoints() {
            self.finish_free(blocks);
        }
        if let Some(step) = self.step_to_ack() {
            self.take_patches(|name| name == request);
            self.ack(step);
        }
        (self.tiers().iter_mut()).try_for_each(Tiers::copy_at_once)
    }
}

impl WorkerOps<'_> {
    /// The blocks to zero before the step runs.
    pub fn take_blocks_to_zero(self) -> Vec<BlockId> {
        mem::take(&mut self.0.pending.to_zero)
    }

    /// Adds a request's blocks from `position` on to those to zero, because their load has failed.
    pub fn zero_from(self, request: &str, position: usize) -> Result<()> {
        let cache = self.0;
        let table = &cache.tables[cache.tables.require(request)?];
        for (group, row) in cache.layout.groups.iter().zip(&table.rows) {
            if group.is_zeroed {
                let blocks = row.blocks.iter().skip(group.blocks_for(position));
                (cache.pending.to_zero).extend(blocks.filter(|&&block| block != NULL_BLOCK));
            }
        }
        Ok(())
    }

    /// The copies to make after the zeroing, if there are any. They can be made all at once, since
    /// none reads what another writes.
    pub fn take_copies(self) -> Option<(Vec<BlockCopy>, DeferredFree)> {
        let mut copies = mem::take(&mut self.0.pending.copies);
        let moves = self.0.pool.take_moves();
        if copies.is_empty() && moves.is_empty() {
            return None;
        }
        let blocks = (copies.iter().rev()).flat_map(|it| [it.destination, it.source]);
        let deferred = self.0.defer_decref(blocks);
        for copy in &mut copies {
            copy.source = *moves.get(&copy.source).unwrap_or(&copy.source);
        }
        let moves = moves.into_iter().map(|(destination, source)| BlockCopy {
            source,
            destination,
        });
        copies.extend(moves);
        Some((copies, deferred))
    }

    /// The detached checkpoints to save during the step, each with its request, if there are any.
    pub fn take_checkpoints(self) -> Option<(Vec<(String, Checkpoint)>, DeferredFree)> {
        let pending = mem::take(&mut self.0.pending.checkpoints);
        let blocks = pending.iter().rev().map(|it| it.checkpoint.block);
        let deferred = (!pending.is_empty()).then(|| self.0.defer_decref(blocks))?;
        let named =
            (pending.iter()).map(|it| (self.0.tables[it.table].name().into(), it.checkpoint));
        Some((named.collect(), deferred))
    }
}
