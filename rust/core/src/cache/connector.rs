//! What a KV connector needs in order to copy blocks: their hashes, pins, and the saved states.

use super::state::Cache;
use crate::chain::BlockHash;
use crate::error::{Result, ensure};
use crate::eviction::Evictor;
use crate::ids::{BlockId, GroupId, ROOT};
use crate::worker_ops::SavedState;

/// The prefixes under which lookups find a block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BlockHashes {
    /// The block's group.
    pub group: GroupId,
    /// The hash of its longest prefix.
    pub hash: BlockHash,
    /// The length of that prefix.
    pub num_tokens: usize,
    /// The hash of a shorter prefix that ends inside the block, if it has one too.
    pub partial_hash: Option<BlockHash>,
}

/// The operations of a KV connector, from [`Cache::connector`].
///
/// ```
/// # use kvtide_core::{AllocRequest, Cache, Layout};
/// let (mut cache, chain) = (Cache::new(Layout::dense(2, 16)?), [[7; 32]]);
/// cache.connector().enable()?;
/// cache.allocate("a", &AllocRequest::tokens(0, 16), &chain)?;
/// cache.publish("a", 16, &chain)?;
/// assert_eq!(cache.connector().find(&chain[0], 0)?, Some(1));
///
/// // A pin outlives the request, so nothing can overwrite the block while it is copied.
/// cache.connector().pin(&[1])?;
/// cache.free("a")?;
/// assert_eq!(cache.usage().free(), 0);
/// cache.connector().unpin(&[1])?;
/// assert_eq!(cache.usage().free(), 1);
/// # Ok::<(), kvtide_core::Error>(())
/// ```
pub struct Connector<'a>(&'a mut Cache);

impl Cache {
    /// The operations of a KV connector.
    pub fn connector(&mut self) -> Connector<'_> {
        Connector(self)
    }
}

impl<'a> Connector<'a> {
    /// Makes an unused cache keep the records that [`find`](Self::find) and
    /// [`take_saved_states`](Self::take_saved_states) answer from.
    pub fn enable(self) -> Result<()> {
        self.0.pool.enable_hash_index()?;
        self.0.offers.enable();
        Ok(())
    }

    /// Has adaptive eviction keep LRU's order. Hints and extra checkpoints work as before.
    ///
    /// It is for a connector that keeps a larger LRU cache, and refreshes only the blocks that it
    /// loads or stores. A start that lingers on the device grows old there, and once both have
    /// dropped it, the rest of that context is of no use.
    pub fn keep_lru_order(self) {
        if let (Evictor::Adaptive(adaptive), _) = self.0.pool.evictor_mut() {
            adaptive.keeps_lru_order = true;
        }
    }

    /// The block of `group` that lookups find for the prefix with this hash.
    pub fn find(self, hash: &BlockHash, group: GroupId) -> Result<Option<BlockId>> {
        ensure!(
            usize::from(group) < self.0.layout.groups.len(),
            InvalidArgument,
            "there is no group {group}"
        );
        self.0.pool.tree().find(hash, group)
    }

    /// A block's hashes, or `None` if lookups cannot find it.
    pub fn block_hashes(self, id: usize) -> Result<Option<BlockHashes>> {
        let (blocks, tree) = (self.0.pool.blocks(), self.0.pool.tree());
        Ok(blocks.keys(blocks.checked_id(id)?).map(|keys| {
            let node = keys.longest().node;
            let has_both = keys.full != ROOT && keys.partial != ROOT;
            BlockHashes {
                group: keys.group,
                hash: *tree.hash(node),
                num_tokens: tree.depth(node) * self.0.layout.settings.hash_block_size,
                partial_hash: has_both.then(|| *tree.hash(keys.partial)),
            }
        }))
    }

    /// Keeps these blocks from being evicted, reused or unmapped, until each is unpinned as often.
    /// The null block is passed over.
    pub fn pin(self, ids: &[usize]) -> Result<()> {
        self.0.pins.pin(&mut self.0.pool, ids)
    }

    /// Ends one pin of each block. It cannot take away a request's reference.
    pub fn unpin(self, ids: &[usize]) -> Result<()> {
        self.0.pins.unpin(&mut self.0.pool, ids)
    }

    /// Says which blocks the connector is copying without having pinned them. They stay mapped, and
    /// in the rows that have them. A free one can be reused, which the connector must wait for.
    pub fn set_being_copied(self, blocks: impl IntoIterator<Item = BlockId>) {
        self.0.pins.being_copied = Some(blocks.into_iter().collect());
    }

    /// The states that requests have published since the last call, in blocks that no step will
    /// overwrite, each with its request. One that has been evicted or withdrawn since is left out.
    pub fn take_saved_states(self) -> Vec<(&'a str, SavedState)> {
        let (mut offers, cache) = (self.0.offers.take(), &*self.0);
        offers.retain(|it| {
            let keys = cache.pool.blocks().keys(it.state.block);
            keys.is_some_and(|keys| keys.longest() == it.key)
        });
        let named = (offers.iter()).map(|it| (cache.tables[it.table].name(), it.state));
        named.collect()
    }

    /// The published states that a request ends with, if it stops at `position` inside a block.
    pub fn last_states(self, request: &str, position: usize) -> Result<Vec<SavedState>> {
        let table = &self.0.tables[self.0.tables.require(request)?];
        let groups = self.0.layout.cached_groups();
        let states = groups.filter(|(_, it)| it.is_state() && !it.is_boundary(position));
        let saved = states.filter_map(|(group, rule)| {
            let row = &table.rows[group as usize];
            let column = row.states.column_holding(rule, position)?;
            let block = row.blocks[column];
            let is_saved =
                row.states.is_running(column) && self.0.pool.blocks().is_published(block);
            is_saved.then_some(SavedState {
                group,
                block,
                position,
            })
        });
        Ok(saved.collect())
    }
}
