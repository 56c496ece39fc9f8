//! The operations that an engine calls. Each one checks first and changes state after.

mod admit;
mod changes;
mod checkpoints;
mod extents;
mod finish;
mod foresee;
mod grow;
mod lend;
mod lookup;
mod merge;
mod orders;
mod publish;
mod recall;
mod shelve;

pub use admit::Demand;
pub use changes::Change;
pub use checkpoints::Checkpoints;
pub use extents::Command;
use extents::Extents;
pub use foresee::Hint;
pub use grow::NewBlocks;
use hashbrown::HashSet;
use lend::Lending;
pub use lend::{Label, SavedState};
pub use lookup::{Bookmark, Hit};
use merge::Merging;
pub use merge::{Moment, Remap};
pub use orders::Copies;
use orders::Orders;
pub use recall::Misses;

use crate::history::History;
use crate::pool::Pool;
use crate::tables::{Table, Tables};
use crate::turns::Turns;
use crate::{BlockId, Error, Eviction, Layout, Result};

/// A paged KV cache with prefix sharing.
pub struct Cache {
    layout: Layout,
    pool: Pool,
    tables: Tables,
    turns: Turns,
    orders: Orders,
    merging: Merging,
    extents: Extents,
    lending: Lending,
    misses: Misses,
    /// Blocks that the step being built has published, and that a hit would read before it runs.
    fresh: HashSet<BlockId>,
    /// Tokens that the step being built has given to prefills, if there are states to split for.
    num_prefill_tokens: usize,
}

impl Cache {
    /// An empty cache that evicts by LRU, and has no history.
    pub fn new(layout: Layout) -> Self {
        Self::with_pool(Pool::new(&layout, Eviction::Lru), layout)
    }

    /// An empty cache that remembers what it has held, and so can tell why a request missed.
    pub fn with_history(layout: Layout, eviction: Eviction) -> Self {
        if layout.cached_groups().next().is_none() {
            return Self::new(layout);
        }
        let mut pool = Pool::new(&layout, eviction);
        pool.history = Some(History::new(&layout));
        Self::with_pool(pool, layout)
    }

    fn with_pool(pool: Pool, layout: Layout) -> Self {
        Self {
            pool,
            tables: Tables::new(layout.groups.len()),
            turns: Turns::default(),
            orders: Orders::default(),
            merging: Merging::default(),
            extents: Extents::default(),
            lending: Lending::default(),
            misses: Misses::default(),
            fresh: HashSet::new(),
            num_prefill_tokens: 0,
            layout,
        }
    }

    /// Starts a step. The one before has been dispatched, so its states can be hit.
    pub fn begin_step(&mut self) {
        self.fresh.clear();
        (self.num_prefill_tokens, self.extents.num_lacking) = (0, 0);
        self.tick();
    }

    /// The cache's shape.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Blocks that no request holds, whether cached or not.
    pub fn num_available(&self) -> usize {
        self.pool.num_available()
    }

    /// Cached blocks that no request holds.
    pub fn num_idle(&self) -> usize {
        self.pool.num_idle()
    }

    /// Blocks that requests or connectors hold.
    pub fn num_held(&self) -> usize {
        self.layout.num_blocks - 1 - self.num_available() - self.pool.num_withheld()
    }

    /// Whether `request` has been allocated and not yet freed.
    pub fn contains(&self, request: &str) -> bool {
        self.tables.find(request).is_ok()
    }

    /// Each group's row for `request`.
    pub fn blocks(&self, request: &str) -> Result<Vec<&[BlockId]>> {
        let rows = &self.tables[self.tables.require(request)?].rows;
        Ok(rows.iter().map(|row| &row.blocks[..]).collect())
    }

    /// Whether lookups can find a block.
    pub fn is_published(&self, id: usize) -> Result<bool> {
        Ok(self.pool.is_published(self.block(id)?))
    }

    /// Whether a hit on any of these blocks must wait until the step being built has written it.
    pub fn any_unwritten(&self, ids: &[usize]) -> bool {
        (ids.iter()).any(|&id| self.block(id).is_ok_and(|it| self.fresh.contains(&it)))
    }

    /// Hides these blocks from lookups. Idle ones become free; requests keep those they hold.
    pub fn evict(&mut self, ids: &[usize]) -> Result<()> {
        let blocks: Vec<_> = ids
            .iter()
            .map(|&id| self.block(id))
            .collect::<Result<_>>()?;
        (blocks.into_iter()).for_each(|block| self.pool.unpublish(block));
        Ok(())
    }

    /// Forgets every cached prefix. No block may be held.
    pub fn reset(&mut self) -> Result<()> {
        if self.num_held() > 0 {
            return Err(Error::BlocksHeld(self.num_held()));
        }
        let journal = self.pool.tree.journal.take();
        self.pool.evict_all_idle();
        self.pool.tree.journal = journal.map(|_| vec![Change::Cleared]);
        Ok(())
    }

    /// Checks that the tables, the slots, the tree and the policy all agree. Takes linear time.
    pub fn check_integrity(&self) -> Result<()> {
        let copied = self.orders.copies.iter().flat_map(|&(from, to)| [from, to]);
        let tips = self.tables.iter().map(|table| table.tip);
        let pins: Vec<_> = tips.chain(self.pool.claims.pins()).collect();
        let ordered = copied.chain(self.orders.checkpoints.iter().map(|it| it.block));
        let held = self.tables.iter().flat_map(Table::held).chain(ordered);
        (self.pool).check_integrity(held.chain(self.lending.blocks()), &pins)?;
        self.check_extents()
    }

    fn block(&self, id: usize) -> Result<BlockId> {
        match self.layout.num_blocks {
            num_blocks if id >= num_blocks => Err(Error::BlockOutOfRange { id, num_blocks }),
            _ => Ok(id as BlockId),
        }
    }
}
