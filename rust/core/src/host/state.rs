//! What the host tier remembers between calls, and the calls that concern it as a whole.

use std::collections::BTreeMap;

use super::copies::List;
use super::loads::Loads;
use crate::blocks::Usage;
use crate::cache::StepInProgress;
use crate::chain::Chain;
use crate::config::Layout;
use crate::error::{Error, Result};
use crate::ids::{BlockId, Key, ROOT};
use crate::store::Store;
use crate::worker_ops::BlockCopy;

/// Blocks for the workers to copy between the tiers. [`Host::finish`] or [`Host::fail`] answers it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Transfer {
    /// The transfer's number. Later transfers have higher numbers.
    pub number: u64,
    /// The request that a load is for. A store has none.
    pub request: Option<String>,
    /// The blocks on the device.
    pub device_blocks: Vec<BlockId>,
    /// The host's block for each of those, counted from the host's first.
    pub host_blocks: Vec<BlockId>,
}

/// What the host tier holds, and has done so far.
#[derive(Debug, Clone, Copy)]
pub struct HostStats {
    /// The host's blocks. Those in use are copies of what the device has too.
    pub usage: Usage,
    /// How many blocks have been sent to the host.
    pub num_stored: u64,
    /// How many blocks have been sent to the device.
    pub num_loaded: u64,
}

#[derive(Default)]
pub struct HostState {
    /// The stores under way, by number. Each holds a reference to its host blocks.
    pub(super) stores: BTreeMap<u64, Vec<BlockCopy>>,
    pub(crate) loads: Loads,
    /// The number of blocks that the next few steps can take.
    pub(super) reserve: usize,
    /// Whether every evictable block is to be stored, since the device is about to be emptied.
    pub(super) is_flushing: bool,
    num_transfers: u64,
    num_stored: u64,
    num_loaded: u64,
}

impl HostState {
    /// The device blocks that stores read. They can be reused, but not unmapped.
    pub fn blocks_being_stored(&self) -> impl Iterator<Item = BlockId> {
        self.stores.values().flatten().map(|it| it.source)
    }

    /// The blocks that the tier holds a reference to.
    pub fn blocks(&self) -> impl Iterator<Item = BlockId> {
        let stored_to = self.stores.values().flatten().map(|it| it.destination);
        stored_to.chain(self.loads.blocks())
    }

    /// Numbers a store, or a load for `request`, and puts it in the workers' terms.
    pub(super) fn issue(
        &mut self,
        layout: &Layout,
        request: Option<String>,
        copies: &[BlockCopy],
    ) -> Transfer {
        self.num_transfers += 1;
        let (sources, destinations) = copies.iter().map(|it| (it.source, it.destination)).unzip();
        let (count, device_blocks, mut host_blocks): (_, _, Vec<_>) = match request {
            None => (&mut self.num_stored, sources, destinations),
            Some(_) => (&mut self.num_loaded, destinations, sources),
        };
        *count += copies.len() as u64;
        (host_blocks.iter_mut()).for_each(|it| *it -= layout.num_blocks as BlockId);
        Transfer {
            number: self.num_transfers,
            request,
            device_blocks,
            host_blocks,
        }
    }
}

/// The operations on the host tier, from [`Cache::host`](crate::Cache::host).
///
/// ```
/// # use kvtide_core::{AllocRequest, Cache, Layout, LoadStatus};
/// // The device has room for one block.
/// let mut cache = Cache::new(Layout::dense(2, 16)?.with_host(4)?);
/// let (first, second) = ([[1; 32]], [[2; 32]]);
/// for chain in [&first, &second] {
///     cache.allocate("a", &AllocRequest::tokens(0, 16), chain)?;
///     cache.publish("a", 16, chain)?;
///     cache.free("a")?;
///     let mut host = cache.host().unwrap();
///     let store = host.take_transfers().remove(0);
///     host.finish(store.number)?;
/// }
/// assert_eq!(cache.lookup(&first, 16, 16)?.num_tokens, 0);
///
/// let mut host = cache.host().unwrap();
/// assert_eq!(host.load("b", &first, 16, 16)?, LoadStatus::Loading);
/// let load = host.take_transfers().remove(0);
/// assert_eq!((load.host_blocks, load.device_blocks), (vec![0], vec![1]));
/// host.finish(load.number)?;
/// assert_eq!(cache.lookup(&first, 16, 16)?.num_tokens, 16);
/// # Ok::<(), kvtide_core::Error>(())
/// ```
pub struct Host<'a> {
    pub(crate) state: &'a mut HostState,
    pub(crate) layout: &'a Layout,
    pub(crate) store: &'a mut Store,
    pub(crate) step: &'a mut StepInProgress,
}

impl Host<'_> {
    /// Keeps this many device blocks ready, so that running requests need not wait for a store.
    pub fn set_reserve(&mut self, num_blocks: usize) {
        self.state.reserve = num_blocks;
    }

    /// The transfers that start with the step being built. Call it once the step is allocated. The
    /// workers must start a load after the steps before this one, and a store after this one too.
    pub fn take_transfers(&mut self) -> Vec<Transfer> {
        if self.is_stalled() {
            return Vec::new();
        }
        let mut transfers = self.start_loads();
        transfers.extend(self.start_stores());
        transfers
    }

    /// Records that every worker has ended a transfer.
    pub fn finish(&mut self, number: u64) -> Result<()> {
        if let Some(copies) = self.state.stores.remove(&number) {
            (copies.into_iter()).for_each(|it| self.store.finish_store(it));
        } else if !self.state.loads.finish(number, self.store) {
            return Err(no_such_transfer(number));
        }
        Ok(())
    }

    /// Records that every worker has ended a transfer, and that one of them could not make it.
    /// Nothing that it has written is used, and it is not tried again. That costs only hits.
    pub fn fail(&mut self, number: u64) -> Result<()> {
        if let Some(copies) = self.state.stores.remove(&number) {
            (copies.into_iter()).for_each(|copy| self.store.fail_store(copy));
        } else if !self.state.loads.fail(number, self.store) {
            return Err(no_such_transfer(number));
        }
        Ok(())
    }

    /// Keeps the cached blocks that end past the token `start` of a chain from being stored. With
    /// `drops_copies`, the host also loses those that it already has.
    pub fn withhold(
        &mut self,
        chain: &(impl Chain + ?Sized),
        start: usize,
        drops_copies: bool,
    ) -> Result<()> {
        let mut path = Vec::new();
        while path.len() < chain.num_hashes() {
            let parent = path.last().copied().unwrap_or(ROOT);
            match self.store.tree().child(parent, &chain.hash_at(path.len())?) {
                Some(node) => path.push(node),
                None => break,
            }
        }
        // The tail goes first, since a node that loses its last block can take its parents along.
        let nodes = path.into_iter().enumerate();
        for (index, node) in nodes.skip(self.layout.depth_of(start)).rev() {
            let hash = chain.hash_at(index)?;
            for (group, _) in self.layout.cached_groups() {
                if drops_copies && self.store.tree().is_live_with(node, &hash) {
                    self.store.drop_from_host(Key { node, group });
                }
                if self.store.tree().is_live_with(node, &hash) {
                    self.store.withhold(Key { node, group });
                }
            }
        }
        Ok(())
    }

    /// Whether a transfer is under way or due, so that even an idle engine should step.
    pub fn has_work(&self) -> bool {
        let is_busy = !self.state.stores.is_empty() || self.state.loads.is_busy();
        !self.is_stalled() && (is_busy || self.is_store_due())
    }

    /// Says whether the transfers under way are overdue. While they are, the cache works as if it
    /// had no host tier, and no request waits for one.
    pub fn set_stalled(&mut self, is_stalled: bool) {
        self.store.host_mut().is_stalled = is_stalled;
        if is_stalled {
            self.state.loads.release_all(self.store);
        }
    }

    /// Has every evictable block stored, until [`Host::evict_device`]. If they do not all fit, the
    /// policy chooses.
    pub fn flush(&mut self) {
        self.state.is_flushing = true;
    }

    /// Evicts every evictable block from the device. The host keeps all that it has.
    pub(crate) fn evict_device(&mut self) {
        self.state.is_flushing = false;
        while self.num_cached_on_device() > 0 {
            self.store.evict_from_device();
        }
    }

    /// What the tier holds, and has done so far.
    pub fn stats(&self) -> HostStats {
        HostStats {
            usage: self.store.blocks().host_usage(),
            num_stored: self.state.num_stored,
            num_loaded: self.state.num_loaded,
        }
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.store.host().is_some_and(|it| it.is_stalled)
    }

    pub(super) fn len(&self, list: List) -> usize {
        self.store.host().map_or(0, |it| it.len(list))
    }

    fn num_cached_on_device(&self) -> usize {
        let blocks = self.store.blocks();
        blocks.usage().evictable + blocks.num_cached_draining()
    }
}

fn no_such_transfer(number: u64) -> Error {
    Error::InvalidArgument(format!("no transfer numbered {number} is under way"))
}
