//! Loads, which bring a waiting request's hit back to the device before the request starts.
//!
//! ```text
//!          enough blocks are ready          the workers answer          the request starts
//! Queued ──────────────────────────▶ Copying ─────────────────▶ Loaded ────────────────────▶
//! ```
//!
//! A load holds a reference to every block of the hit, so that none leaves while the others come.
//! The request itself has no blocks yet. So it can be aborted, or start without the load, at any
//! time. And since a loaded block has a copy in its tier, a load that is in the way of another
//! request can be released at the cost of one more copy.

use std::mem;

use super::transfers::{Transfer, Transfers};
use crate::config::Layout;
use crate::error::{Error, Result};
use crate::ids::{BlockId, NULL_BLOCK};
use crate::pool::Pool;
use crate::worker_ops::BlockCopy;

/// What a waiting request should do about the part of its hit that is in a tier.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LoadStatus {
    /// It has nothing to wait for, and can start on the device's hit.
    Ready,
    /// It should wait for a load, its own or another request's. Others may pass it.
    Loading,
    /// It does not fit yet, so its load has not started.
    NoRoom,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Queued,
    /// The workers have this transfer. It has references of its own, so it can outlive the load.
    Copying(u64),
    Loaded,
}

struct Load {
    request: String,
    stage: Stage,
    /// The hit's blocks, row after row. Once the load has started, they are all on the device.
    blocks: Vec<BlockId>,
    num_to_load: usize,
    /// The blocks that the request will take beyond its hit.
    num_beyond: usize,
    /// The tokens by which the load lengthens the hit.
    num_tokens: usize,
}

/// The loads of waiting requests, from the oldest. There are only as many as fit on the device.
#[derive(Default)]
pub struct Loads(Vec<Load>);

impl Loads {
    /// The blocks that queued loads are about to allocate.
    pub fn num_queued(&self) -> usize {
        let queued = self.0.iter().filter(|load| load.stage == Stage::Queued);
        queued.map(|load| load.num_to_load).sum()
    }

    /// The blocks that the requests which wait for a load have been promised.
    pub fn num_promised(&self) -> usize {
        let waiting = self.0.iter().filter(|load| load.stage != Stage::Loaded);
        self.num_queued() + waiting.map(|load| load.num_beyond).sum::<usize>()
    }

    /// Drops a request's references, if it has a load. Returns the tokens that it has loaded.
    #[inline]
    pub fn release(&mut self, request: &str, pool: &mut Pool) -> usize {
        let Some(index) = self.0.iter().position(|load| load.request == request) else {
            return 0;
        };
        let mut load = self.0.remove(index);
        load.let_go(pool);
        load.num_tokens
    }

    pub fn release_all(&mut self, pool: &mut Pool) {
        self.0.drain(..).for_each(|mut load| load.let_go(pool));
    }

    /// Lets go of the ended loads that would keep a draining extent until their requests' turn.
    pub fn release_draining(&mut self, pool: &mut Pool) {
        for load in self.0.iter_mut().filter(|load| load.stage == Stage::Loaded) {
            if (load.blocks.iter()).any(|&block| pool.blocks().is_draining(block)) {
                load.let_go(pool);
            }
        }
    }

    /// Lets go of the loads' blocks, if that may free those that a request was refused. Otherwise
    /// it returns the refusal. The request's own load counts too, since its hit may have changed.
    ///
    /// A request that waits lets the loads under way keep their turn. One that `is_running` does
    /// not, since it would preempt another, and waits for those that are being copied.
    #[cold]
    pub fn give_way(&mut self, is_running: bool, refusal: Error, pool: &mut Pool) -> Result<()> {
        let Error::OutOfBlocks { needed, available } = refusal else {
            return Err(refusal);
        };
        let is_in_the_way = |load: &Load| is_running || load.stage == Stage::Loaded;
        let in_the_way = self.0.iter().filter(|load| is_in_the_way(load));
        if available + in_the_way.map(|load| load.blocks.len()).sum::<usize>() < needed {
            return Err(refusal);
        }
        let mut outcome = Err(Error::AwaitsCopies { needed: 0 });
        for load in self.0.iter_mut().filter(|load| is_in_the_way(load)) {
            if !matches!(load.stage, Stage::Copying(_)) && !load.blocks.is_empty() {
                load.let_go(pool);
                outcome = Ok(());
            }
        }
        outcome
    }

    /// The blocks that the loads hold a reference to.
    pub(super) fn blocks(&self) -> impl Iterator<Item = BlockId> {
        self.0.iter().flat_map(|load| &load.blocks).copied()
    }

    pub(super) fn is_pending(&self, request: &str) -> bool {
        (self.0.iter()).any(|load| load.request == request && load.stage != Stage::Loaded)
    }

    /// Queues the load of a hit's `rows`, which adds `num_tokens` to the device's hit. It refuses
    /// unless a request of `peak_blocks` would fit, and leave `headroom` blocks free.
    pub(super) fn queue(
        &mut self,
        request: &str,
        (rows, num_tokens): (Vec<Vec<BlockId>>, usize),
        (peak_blocks, headroom): (usize, usize),
        pool: &mut Pool,
    ) -> Result<()> {
        let (mut blocks, states) = (rows.concat(), pool.blocks());
        blocks.retain(|&block| block != NULL_BLOCK);
        let to_load = || blocks.iter().filter(|&&block| !states.is_on_device(block));
        if to_load().any(|&block| !states.is_evictable(block)) {
            // Another request's load is bringing them.
            return Ok(());
        }
        let (num_to_load, num_beyond) =
            (to_load().count(), peak_blocks.saturating_sub(blocks.len()));
        let evictable = blocks.iter().filter(|&&block| states.is_evictable(block));
        pool.require_free(evictable.count() + num_beyond + self.num_promised() + headroom)?;

        blocks.iter().for_each(|&block| pool.incref(block));
        let num_tokens = self.release(request, pool) + num_tokens;
        self.0.push(Load {
            request: request.to_owned(),
            stage: Stage::Queued,
            blocks,
            num_to_load,
            num_beyond,
            num_tokens,
        });
        Ok(())
    }

    /// Starts the queued loads in order, as far as blocks are ready.
    pub(super) fn start(
        &mut self,
        layout: &Layout,
        pool: &mut Pool,
        transfers: &mut Transfers,
    ) -> Vec<Transfer> {
        let mut started = Vec::new();
        for load in self.0.iter_mut().filter(|load| load.stage == Stage::Queued) {
            if pool.require_free(load.num_to_load).is_err() {
                // Running requests have taken its room.
                load.let_go(pool);
                continue;
            } else if pool.require_ready(load.num_to_load).is_err() {
                break;
            }
            let mut copies = Vec::new();
            for block in &mut load.blocks {
                if !pool.blocks().is_on_device(*block) {
                    let (source, destination) = (*block, pool.alloc());
                    pool.incref(destination);
                    copies.push(BlockCopy {
                        source,
                        destination,
                    });
                    *block = destination;
                }
            }
            let transfer = transfers.start(layout, Some(load.request.clone()), copies);
            load.stage = Stage::Copying(transfer.number);
            started.push(transfer);
        }
        started
    }

    /// Ends a load's transfer. If it has failed, the tier loses the blocks, so the request's next
    /// turn finds a shorter hit.
    pub(super) fn end(
        &mut self,
        number: u64,
        copies: &[BlockCopy],
        has_succeeded: bool,
        pool: &mut Pool,
    ) {
        let load = (self.0.iter_mut()).find(|load| load.stage == Stage::Copying(number));
        if has_succeeded {
            copies.iter().for_each(|&copy| pool.finish_load(copy));
            pool.decref_from_tail(copies.iter().map(|copy| copy.destination));
            load.into_iter().for_each(|load| load.stage = Stage::Loaded);
        } else {
            for copy in copies.iter().rev() {
                pool.fail_load(copy.source);
                pool.decref(copy.destination);
            }
            load.into_iter().for_each(|load| load.let_go(pool));
        }
    }
}

impl Load {
    /// Drops the references, so that the request's next turn starts afresh.
    fn let_go(&mut self, pool: &mut Pool) {
        pool.decref_from_tail(self.blocks.drain(..));
        if mem::replace(&mut self.stage, Stage::Loaded) != Stage::Loaded {
            self.num_tokens = 0;
        }
    }
}
