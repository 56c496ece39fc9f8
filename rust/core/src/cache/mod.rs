//! The operations that an engine calls. Each one checks first and changes state after.

mod lookup;

pub use lookup::{Bookmark, Hit};

use crate::error::ensure;
use crate::pool::Pool;
use crate::tables::{Tables, UnusedName};
use crate::tree::{Key, ROOT};
use crate::{BlockId, Chain, Detached, Error, EvictionPolicy, Layout, Lru, Result};

/// What a request needs for its next step.
#[derive(Debug, Default, Clone, Copy)]
pub struct Demand {
    /// The tokens that need a slot, counted from the request's first.
    pub num_tokens: usize,
    /// How many of them to take from the cache. Only a request's first allocation can.
    pub num_reused: usize,
    /// Refuse unless this many tokens would fit too. They are not allocated.
    pub must_fit: usize,
    /// Refuse unless this many blocks would stay available.
    pub headroom: usize,
}

impl Demand {
    /// Slots for `num_tokens` tokens, on no further terms.
    pub fn tokens(num_tokens: usize) -> Self {
        Self {
            num_tokens,
            ..Self::default()
        }
    }
}

/// A paged KV cache with prefix sharing.
pub struct Cache {
    layout: Layout,
    pool: Pool,
    tables: Tables,
    /// Each group's table length before the latest allocation.
    lengths_before: Vec<usize>,
}

impl Cache {
    /// An empty cache that evicts by [`Lru`].
    pub fn new(layout: Layout) -> Self {
        let policy = Box::new(Lru::new(layout.num_blocks));
        Self::with_policy(layout, policy)
    }

    /// An empty cache that evicts by `policy`.
    pub fn with_policy(layout: Layout, policy: Box<dyn EvictionPolicy>) -> Self {
        Self {
            pool: Pool::new(&layout, policy),
            tables: Tables::new(layout.groups.len()),
            lengths_before: vec![0; layout.groups.len()],
            layout,
        }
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

    /// Blocks that requests hold.
    pub fn num_held(&self) -> usize {
        self.layout.num_blocks - 1 - self.num_available()
    }

    /// Whether `request` has been allocated and not yet freed.
    pub fn contains(&self, request: &str) -> bool {
        self.tables.find(request).is_ok()
    }

    /// Each group's blocks for `request`, in token order.
    pub fn blocks(&self, request: &str) -> Result<&[Vec<BlockId>]> {
        Ok(&self.tables[self.tables.require(request)?].blocks)
    }

    /// How many tokens into `request` every group has a published block, for usage reports.
    pub fn num_published(&self, request: &str) -> Result<usize> {
        let table = &self.tables[self.tables.require(request)?];
        let groups = self.layout.groups.iter().zip(&table.blocks);
        let ends = groups.map(|(group, blocks)| {
            // The last of them may have been evicted by id since.
            let mut published = blocks[..group.blocks_for(table.num_published)].iter();
            let last = published.rposition(|&block| self.pool.is_published(block));
            last.map_or(0, |index| (index + 1) * group.block_size)
        });
        Ok(ends.min().unwrap_or(0))
    }

    /// Meets `demand` whole or not at all, and returns each group's newly taken blocks.
    ///
    /// The first call admits the request. It finds the reused prefix afresh from `chain`, so a
    /// lookup that has gone stale is an error and never a wrong block.
    pub fn allocate<'a, C: Chain + ?Sized>(
        &'a mut self,
        request: &str,
        demand: Demand,
        chain: &C,
    ) -> Result<impl ExactSizeIterator<Item = &'a [BlockId]> + Clone + use<'a, C>> {
        let place = match self.tables.find(request) {
            Ok(place) => {
                ensure!(
                    demand.num_reused == 0,
                    InvalidArgument,
                    "request {request:?} is already allocated, so it cannot reuse a prefix"
                );
                self.check_room(demand, &self.tables[place].blocks, 0)?;
                place
            }
            Err(name) if demand.num_reused == 0 => {
                self.check_room(demand, &[], 0)?;
                self.tables.open(name)
            }
            Err(name) => self.open_on_hit(name, demand, chain)?,
        };

        let tables = &mut self.tables[place].blocks;
        let groups = self.layout.groups.iter().zip(&mut self.lengths_before);
        for (blocks, (group, before)) in tables.iter_mut().zip(groups) {
            *before = blocks.len();
            let missing = *before..group.blocks_for(demand.num_tokens);
            blocks.extend(missing.map(|_| self.pool.take()));
        }
        let grown = tables.iter().zip(&self.lengths_before);
        Ok(grown.map(|(blocks, &before)| &blocks[before..]))
    }

    /// Opens a table on the reused prefix, if the rest of the demand fits. Every group's hit is
    /// held before any block is taken, so that one group cannot evict another's.
    fn open_on_hit(
        &mut self,
        name: UnusedName<'_>,
        demand: Demand,
        chain: &(impl Chain + ?Sized),
    ) -> Result<usize> {
        ensure!(
            demand.num_reused <= demand.num_tokens,
            InvalidArgument,
            "cannot reuse {} tokens for a request of {}",
            demand.num_reused,
            demand.num_tokens
        );
        let hit = self.lookup(chain, demand.num_reused)?;
        let (wanted, cached) = (demand.num_reused, hit.num_tokens);
        if cached < wanted {
            return Err(Error::PrefixNotCached { wanted, cached });
        }
        let reused = || hit.blocks.iter().flatten().copied();
        let num_idle = reused().filter(|&block| self.pool.refs(block) == 0).count();
        self.check_room(demand, &hit.blocks, num_idle)?;

        reused().for_each(|block| self.pool.retain(block));
        self.pool.tree.move_pin(ROOT, hit.tip);
        let place = self.tables.open(name);
        let table = &mut self.tables[place];
        for (blocks, reused) in table.blocks.iter_mut().zip(&hit.blocks) {
            blocks.extend(reused);
        }
        (table.num_reused, table.num_published) = (hit.num_tokens, hit.num_tokens);
        table.tip = hit.tip;
        Ok(place)
    }

    /// Whether `demand` fits, for a request that starts from the blocks in `tables`. Of those,
    /// `num_idle` still count as available.
    fn check_room(&self, demand: Demand, tables: &[Vec<BlockId>], num_idle: usize) -> Result<()> {
        let num_tokens = demand.num_tokens.max(demand.must_fit);
        let mut needed = num_idle.saturating_add(demand.headroom);
        for (id, group) in self.layout.groups.iter().enumerate() {
            let held = tables.get(id).map_or(0, Vec::len);
            needed = needed.saturating_add(group.blocks_for(num_tokens).saturating_sub(held));
        }
        match self.num_available() {
            available if available < needed => Err(Error::OutOfBlocks { needed, available }),
            _ => Ok(()),
        }
    }

    /// Lets lookups find the request's full blocks within `num_tokens`, as far as `chain` goes.
    ///
    /// They must be written by the time another request reads them. If the step that writes
    /// them is called off, [`Cache::withdraw`] them.
    pub fn publish(
        &mut self,
        request: &str,
        num_tokens: usize,
        chain: &(impl Chain + ?Sized),
    ) -> Result<()> {
        let place = self.tables.require(request)?;
        let (layout, pool, table) = (&self.layout, &mut self.pool, &mut self.tables[place]);
        let start = table.num_published;
        let end = num_tokens.min(chain.num_hashes().saturating_mul(layout.hash_size));
        if end < start + layout.alignment {
            return Ok(());
        }
        let end = layout.align_down(end);
        for (group, blocks) in layout.groups.iter().zip(&table.blocks) {
            let allocated = blocks.len() * group.block_size;
            ensure!(
                end <= allocated,
                InvalidArgument,
                "cannot publish {end} tokens of request {request:?}: it has slots for {allocated}"
            );
        }
        let depths = start / layout.hash_size..end / layout.hash_size;
        ensure!(
            start == 0 || chain.hash_at(depths.start - 1)? == *pool.tree.hash(table.tip),
            InvalidArgument,
            "these hashes do not continue the {start} tokens that request {request:?} published"
        );
        let hashes: Vec<_> = depths
            .map(|depth| chain.hash_at(depth))
            .collect::<Result<_>>()?;

        let (mut node, mut position) = (table.tip, start);
        for hash in &hashes {
            node = pool.tree.descend(node, hash);
            position += layout.hash_size;
            for ((id, group), blocks) in layout.numbered_groups().zip(&table.blocks) {
                if position.is_multiple_of(group.block_size) {
                    let block = blocks[position / group.block_size - 1];
                    pool.publish(block, Key { node, group: id });
                }
            }
        }
        pool.tree.move_pin(table.tip, node);
        (table.num_published, table.tip) = (end, node);
        Ok(())
    }

    /// Unpublishes what the request published past its first `num_written` tokens, because the
    /// step that would have written it will not run. The request keeps its blocks.
    pub fn withdraw(&mut self, request: &str, num_written: usize) -> Result<()> {
        let place = self.tables.require(request)?;
        let (layout, pool, table) = (&self.layout, &mut self.pool, &mut self.tables[place]);
        let end = table.num_published;
        let start = layout.align_down(num_written).clamp(table.num_reused, end);
        let unwritten = || {
            let groups = layout.groups.iter().zip(&table.blocks);
            groups
                .flat_map(|(group, blocks)| &blocks[group.blocks_for(start)..group.blocks_for(end)])
        };
        if let Some(&block) = unwritten().find(|&&block| pool.refs(block) > 1) {
            return Err(Error::BlockShared(block));
        }

        unwritten().for_each(|&block| pool.unpublish(block));
        let tip = pool
            .tree
            .ancestor(table.tip, (end - start) / layout.hash_size);
        pool.tree.move_pin(table.tip, tip);
        (table.num_published, table.tip) = (start, tip);
        Ok(())
    }

    /// Ends or preempts a request. What it published stays cached.
    #[inline]
    pub fn free(&mut self, request: &str) -> Result<()> {
        let detached = self.detach(request)?;
        self.release(detached);
        Ok(())
    }

    /// The first half of a deferred [`Cache::free`]: the request is gone, and its name can be
    /// admitted again, but its blocks stay held.
    #[inline]
    pub fn detach(&mut self, request: &str) -> Result<Detached> {
        self.tables.detach(request)
    }

    /// The second half of a deferred [`Cache::free`], once no step can touch the blocks.
    #[inline]
    pub fn release(&mut self, detached: Detached) {
        self.tables.close(detached, |table| {
            for blocks in &table.blocks {
                // Tails go first: a block is no use without those before it.
                blocks.iter().rev().for_each(|&block| self.pool.put(block));
            }
            self.pool.tree.move_pin(table.tip, ROOT);
        });
    }

    /// Hides these blocks from lookups. Idle ones become free; requests keep those they hold.
    pub fn evict(&mut self, ids: &[usize]) -> Result<()> {
        let num_blocks = self.layout.num_blocks;
        if let Some(&id) = ids.iter().find(|&&id| id >= num_blocks) {
            return Err(Error::BlockOutOfRange { id, num_blocks });
        }
        ids.iter()
            .for_each(|&id| self.pool.unpublish(id as BlockId));
        Ok(())
    }

    /// Forgets every cached prefix. No block may be held.
    pub fn reset(&mut self) -> Result<()> {
        if self.num_held() > 0 {
            return Err(Error::BlocksHeld(self.num_held()));
        }
        self.pool.evict_all_idle();
        Ok(())
    }

    /// Checks that the tables, the slots, the tree and the policy all agree. Takes linear time.
    pub fn check_integrity(&self) -> Result<()> {
        let held = self
            .tables
            .iter()
            .flat_map(|table| table.blocks.iter().flatten().copied());
        let pins: Vec<_> = self.tables.iter().map(|table| table.tip).collect();
        self.pool.check_integrity(held, &pins)
    }
}
