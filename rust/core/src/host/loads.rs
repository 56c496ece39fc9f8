//! Loads, which bring a waiting request's hit back to the device before the request is admitted.
//!
//! ```text
//!          enough blocks are ready          the workers answer          the request is admitted
//! Queued ──────────────────────────▶ Copying ─────────────────▶ Loaded ────────────────────────▶
//! ```
//!
//! A load holds a reference to every block of the hit, so that none leaves while the others come.
//! The request itself has no blocks yet. So it can be aborted, or start without the load, at any
//! time. And since a loaded block has a copy on the host, a load that is in the way of another
//! request can be released at the cost of one more copy.

use std::collections::BTreeMap;
use std::mem;

use super::state::{Host, Transfer};
use crate::blocks::{Blocks, Usage};
use crate::chain::Chain;
use crate::error::{Error, Result};
use crate::ids::{BlockId, NULL_BLOCK};
use crate::index::Path;
use crate::store::Store;
use crate::worker_ops::BlockCopy;

/// What a waiting request should do about the part of its hit that is on the host.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LoadStatus {
    /// It has nothing to wait for, and can be admitted on the device's hit.
    Ready,
    /// It should wait for a load, its own or another request's. Others may pass it.
    Loading,
    /// It does not fit yet, so its load has not started.
    NoRoom,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Queued,
    /// The workers have the transfer with this number.
    Copying(u64),
    Loaded,
}

struct Load {
    request: String,
    stage: Stage,
    /// The hit's blocks, row after row. Once the load has started, they are all on the device.
    blocks: Vec<BlockId>,
    num_on_host: usize,
    /// The blocks that the request will take beyond its hit.
    num_beyond: usize,
    /// The tokens by which the load lengthens the hit.
    num_tokens: usize,
}

/// The loads of waiting requests, from the oldest. There are only as many as fit on the device.
#[derive(Default)]
pub struct Loads {
    loads: Vec<Load>,
    /// The copies under way, by transfer. Each holds a reference to both its blocks, so that it can
    /// outlive its load.
    copying: BTreeMap<u64, Vec<BlockCopy>>,
}

impl Loads {
    /// The blocks that queued loads are about to allocate.
    pub fn num_queued(&self) -> usize {
        let queued = self.loads.iter().filter(|it| it.stage == Stage::Queued);
        queued.map(|it| it.num_on_host).sum()
    }

    /// The blocks that the requests which wait for a load have been promised.
    pub fn num_promised(&self) -> usize {
        let waiting = self.loads.iter().filter(|it| it.stage != Stage::Loaded);
        self.num_queued() + waiting.map(|it| it.num_beyond).sum::<usize>()
    }

    /// The device's usage, with the blocks that only a load holds counted as evictable.
    pub fn usage_without(&self, pool: &Blocks) -> Usage {
        let held = self.loads.iter().flat_map(|it| &it.blocks);
        let held_alone = held.filter(|&&it| !pool.is_on_host(it) && pool.refs(it) == 1);
        let num_held = held_alone.count() + self.copying.values().map(Vec::len).sum::<usize>();
        let mut usage = pool.usage();
        usage.in_use -= num_held;
        usage.evictable += num_held;
        usage
    }

    /// Drops a request's references, if it has a load. Returns the tokens that it has loaded.
    #[inline]
    pub fn release(&mut self, request: &str, store: &mut Store) -> usize {
        let Some(index) = self.loads.iter().position(|it| it.request == request) else {
            return 0;
        };
        let mut load = self.loads.remove(index);
        load.let_go(store);
        load.num_tokens
    }

    pub fn release_all(&mut self, store: &mut Store) {
        self.loads.drain(..).for_each(|mut it| it.let_go(store));
    }

    /// Lets go of the ended loads that would keep a draining extent until their requests' turn.
    pub fn release_draining(&mut self, store: &mut Store) {
        for load in self.loads.iter_mut().filter(|it| it.stage == Stage::Loaded) {
            if load.blocks.iter().any(|&it| store.blocks().is_draining(it)) {
                load.let_go(store);
            }
        }
    }

    /// Lets go of the loads' blocks, if that may free those that a request was refused. Otherwise
    /// it returns the refusal. The request's own load counts too, since its hit may have changed.
    ///
    /// A request that waits lets the loads under way keep their turn. One that `is_running` does
    /// not, since it would preempt another, and waits for those that are being copied.
    #[cold]
    pub fn give_way(&mut self, is_running: bool, refusal: Error, store: &mut Store) -> Result<()> {
        let Error::OutOfBlocks { needed, available } = refusal else {
            return Err(refusal);
        };
        let is_in_the_way = |it: &Load| is_running || it.stage == Stage::Loaded;
        let in_the_way = self.loads.iter().filter(|it| is_in_the_way(it));
        if available + in_the_way.map(|it| it.blocks.len()).sum::<usize>() < needed {
            return Err(refusal);
        }
        let mut outcome = Err(Error::AwaitsCopies { needed: 0 });
        for load in self.loads.iter_mut().filter(|it| is_in_the_way(it)) {
            if !matches!(load.stage, Stage::Copying(_)) && !load.blocks.is_empty() {
                load.let_go(store);
                outcome = Ok(());
            }
        }
        outcome
    }

    pub fn is_busy(&self) -> bool {
        !self.copying.is_empty() || self.num_queued() > 0
    }

    /// Ends the transfer with this number, and returns whether it was a load.
    pub(super) fn finish(&mut self, number: u64, store: &mut Store) -> bool {
        let Some(copies) = self.copying.remove(&number) else {
            return false;
        };
        copies.iter().for_each(|&it| store.finish_load(it));
        decref_from_tail(store, copies.iter().map(|it| it.destination));
        let mut loads = self.loads.iter_mut();
        if let Some(load) = loads.find(|it| it.stage == Stage::Copying(number)) {
            load.stage = Stage::Loaded;
        }
        true
    }

    /// Gives up the transfer with this number, and returns whether it was a load. The host loses
    /// the blocks, so the request's next turn finds a shorter hit.
    pub(super) fn fail(&mut self, number: u64, store: &mut Store) -> bool {
        let Some(copies) = self.copying.remove(&number) else {
            return false;
        };
        for copy in copies.iter().rev() {
            store.fail_load(copy.source);
            store.decref(copy.destination);
        }
        let mut loads = self.loads.iter_mut();
        if let Some(load) = loads.find(|load| load.stage == Stage::Copying(number)) {
            load.let_go(store);
        }
        true
    }

    /// The host blocks that are being copied to the device.
    pub fn sources(&self) -> impl Iterator<Item = BlockId> {
        self.copying.values().flatten().map(|it| it.source)
    }

    /// The blocks that the loads hold a reference to.
    pub(super) fn blocks(&self) -> impl Iterator<Item = BlockId> {
        let copies = self.copying.values().flatten();
        let held = self.loads.iter().flat_map(|it| &it.blocks).copied();
        held.chain(copies.flat_map(|it| [it.source, it.destination]))
    }
}

impl Load {
    /// Drops the references, so that the request's next turn starts afresh.
    fn let_go(&mut self, store: &mut Store) {
        decref_from_tail(store, self.blocks.drain(..));
        if mem::replace(&mut self.stage, Stage::Loaded) != Stage::Loaded {
            self.num_tokens = 0;
        }
    }
}

/// Tails are freed first, and so evicted first: a block is no use without those before.
fn decref_from_tail(store: &mut Store, blocks: impl DoubleEndedIterator<Item = BlockId>) {
    store.evictor_mut().0.end_batch();
    blocks.rev().for_each(|block| store.decref(block));
    store.evictor_mut().0.end_batch();
}

impl Host<'_> {
    /// Loads what the host has of the first `max_tokens` tokens of a request of `length`, whose
    /// turn it is. Ask again until it is ready, and then look the request up as usual.
    pub fn load(
        &mut self,
        request: &str,
        chain: &(impl Chain + ?Sized),
        max_tokens: usize,
        length: usize,
    ) -> Result<LoadStatus> {
        loop {
            match self.try_load(request, chain, max_tokens, length, 0) {
                Err(refusal @ Error::OutOfBlocks { .. }) => {
                    if let Err(refusal) = self.state.loads.give_way(false, refusal, self.store) {
                        self.step.note_refusal(&refusal);
                        return Ok(LoadStatus::NoRoom);
                    }
                }
                outcome => return outcome,
            }
        }
    }

    /// Starts the load of a request whose turn has not come, if `headroom` blocks would stay free.
    pub fn load_early(
        &mut self,
        request: &str,
        chain: &(impl Chain + ?Sized),
        max_tokens: usize,
        length: usize,
        headroom: usize,
    ) -> Result<()> {
        match self.try_load(request, chain, max_tokens, length, headroom) {
            Ok(_) | Err(Error::OutOfBlocks { .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn try_load(
        &mut self,
        request: &str,
        chain: &(impl Chain + ?Sized),
        max_tokens: usize,
        length: usize,
        headroom: usize,
    ) -> Result<LoadStatus> {
        let mut loads = self.state.loads.loads.iter();
        if loads.any(|it| it.request == request && it.stage != Stage::Loaded) {
            return Ok(LoadStatus::Loading);
        }
        let path = Path::find(self.layout, self.store.tree(), chain, max_tokens, length)?;
        let (hit, pool) = (path.hit_length(), self.store.blocks());
        let mut blocks = path.rows(hit).concat();
        let num_tokens = hit - path.on_device().hit_length();
        if num_tokens == 0 || self.is_stalled() {
            return Ok(LoadStatus::Ready);
        }
        blocks.retain(|&block| block != NULL_BLOCK);
        let on_host = || blocks.iter().filter(|&&block| pool.is_on_host(block));
        if on_host().any(|&block| !pool.is_evictable(block)) {
            return Ok(LoadStatus::Loading);
        }

        let num_on_host = on_host().count();
        let num_beyond = self.layout.peak_blocks(length).saturating_sub(blocks.len());
        let num_free = blocks.iter().filter(|&&it| pool.is_evictable(it)).count();
        let besides = self.state.loads.num_promised() + headroom;
        self.store.require_free(num_free + num_beyond + besides)?;

        blocks.iter().for_each(|&block| self.store.incref(block));
        let num_loaded_before = self.state.loads.release(request, self.store);
        self.state.loads.loads.push(Load {
            request: request.to_owned(),
            stage: Stage::Queued,
            blocks,
            num_on_host,
            num_beyond,
            num_tokens: num_loaded_before + num_tokens,
        });
        Ok(LoadStatus::Loading)
    }

    /// Starts the queued loads in order, as far as blocks are ready.
    pub(super) fn start_loads(&mut self) -> Vec<Transfer> {
        let mut transfers = Vec::new();
        let is_queued = |it: &Load| it.stage == Stage::Queued;
        while let Some(index) = self.state.loads.loads.iter().position(is_queued) {
            let load = &mut self.state.loads.loads[index];
            if self.store.require_free(load.num_on_host).is_err() {
                // Running requests have taken its room.
                load.let_go(self.store);
                continue;
            } else if self.store.require_ready(load.num_on_host).is_err() {
                break;
            }
            let mut copies = Vec::new();
            for block in &mut load.blocks {
                if self.store.blocks().is_on_host(*block) {
                    let (source, destination) = (*block, self.store.alloc());
                    self.store.incref(destination);
                    copies.push(BlockCopy {
                        source,
                        destination,
                    });
                    *block = destination;
                }
            }
            let request = Some(load.request.clone());
            let transfer = self.state.issue(self.layout, request, &copies);
            self.state.loads.loads[index].stage = Stage::Copying(transfer.number);
            self.state.loads.copying.insert(transfer.number, copies);
            transfers.push(transfer);
        }
        transfers
    }
}
