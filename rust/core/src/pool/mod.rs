//! The block pool: the one place where a block changes state.
//!
//! A block's state, its keys in the prefix tree and its place in the eviction policy must always
//! agree. So the pool owns all three, lets others only read them, and changes them together. The
//! policy names victims, but the pool evicts them, so no policy can leave a stale hash behind.

mod copies;
mod elastic;
mod tiers;
mod weights;

use std::collections::BTreeMap;

use self::copies::Copies;
pub use self::copies::{List, TierCopy};
use crate::blocks::Blocks;
use crate::chain::BlockHash;
use crate::config::Layout;
use crate::error::{Error, Result, ensure};
use crate::eviction::{Batch, Context, Eviction, Evictor, FreePlan, Queue};
use crate::history::Loss;
use crate::ids::{BlockId, Key, Keys, NodeId};
use crate::index::{EventLog, PrefixTree};

pub struct Pool {
    blocks: Blocks,
    tree: PrefixTree,
    evictor: Evictor,
    /// The device blocks that a tier has a copy of, if there are tiers.
    copies: Option<Copies>,
    /// The source of each block that the step being built moves, by its destination.
    moves: BTreeMap<BlockId, BlockId>,
    pub num_evicted: u64,
    pub num_displaced: u64,
    /// The losses that the history has not yet recorded.
    pub losses: Vec<(BlockHash, Loss)>,
}

impl Pool {
    pub fn new(layout: &Layout, eviction: Eviction) -> Self {
        Self {
            blocks: Blocks::new(layout.tiers),
            tree: PrefixTree::new(layout),
            evictor: Evictor::new(eviction, layout),
            copies: layout.has_tiers().then(|| Copies::new(layout.num_blocks)),
            moves: BTreeMap::new(),
            num_evicted: 0,
            num_displaced: 0,
            losses: Vec::new(),
        }
    }

    pub fn blocks(&self) -> &Blocks {
        &self.blocks
    }

    pub fn tree(&self) -> &PrefixTree {
        &self.tree
    }

    pub fn evictor(&self) -> &Evictor {
        &self.evictor
    }

    /// The evictor, and what it may read. It can record a request, but can change no block.
    #[inline]
    pub fn evictor_mut(&mut self) -> (&mut Evictor, Context<'_>) {
        let (blocks, tree) = (&self.blocks, &mut self.tree);
        (&mut self.evictor, Context { blocks, tree })
    }

    pub fn events(&mut self) -> &mut EventLog {
        self.tree.events()
    }

    pub fn enable_hash_index(&mut self) -> Result<()> {
        self.tree.enable_hash_index()
    }

    // References

    /// Refuses unless [`Pool::alloc`] can be called this many times.
    #[inline]
    pub fn require_free(&self, needed: usize) -> Result<()> {
        match self.blocks.usage().free() {
            available if available < needed => Err(Error::OutOfBlocks { needed, available }),
            _ => Ok(()),
        }
    }

    /// Returns a device block with one reference. It evicts only when no block is empty.
    #[inline(always)]
    pub fn alloc(&mut self) -> BlockId {
        while self.blocks.usage().empty == 0 {
            match self.copies {
                None => self.evict_for_room(),
                Some(_) => self.evict_from_device(),
            }
            self.num_displaced += 1;
        }
        let block = self.blocks.alloc();
        // A move into this block would now overwrite what its new owner puts there.
        if !self.moves.is_empty() {
            self.moves.remove(&block);
        }
        block
    }

    /// Adds a reference to a block that is in use or evictable.
    #[inline]
    pub fn incref(&mut self, block: BlockId) {
        if self.blocks.incref(block) {
            self.evictor.remove(block);
            self.note_evictable(block, false);
        }
    }

    /// Adds a reference to any mapped block. An empty one has its old contents until it is reused.
    pub fn incref_even_if_empty(&mut self, block: BlockId) {
        match self.blocks.is_empty(block) {
            true => self.blocks.alloc_by_id(block),
            false => self.incref(block),
        }
    }

    /// Drops a reference. After the last one, a published block stays cached.
    #[inline(always)]
    pub fn decref(&mut self, block: BlockId) {
        self.decref_into(block, Queue::FreedMidRequest);
    }

    #[inline(always)]
    fn decref_into(&mut self, block: BlockId, queue: Queue) {
        if self.blocks.decref(block) {
            self.evictor.insert(block, queue);
            self.note_evictable(block, true);
        }
    }

    /// Drops the references to a prefix's blocks. Tails are freed first, and so evicted first: a
    /// block is no use without those before.
    pub fn decref_from_tail(&mut self, blocks: impl DoubleEndedIterator<Item = BlockId>) {
        self.evictor.end_batch();
        blocks.rev().for_each(|block| self.decref(block));
        self.evictor.end_batch();
    }

    /// Drops the references of a request that has ended, as the evictor has planned.
    pub fn decref_as_planned(&mut self, plan: FreePlan) {
        plan.adopted.iter().for_each(|&block| self.incref(block));
        for Batch { queue, blocks } in plan.batches {
            self.evictor.end_batch();
            for block in blocks {
                self.decref_into(block, queue);
                self.demote_spare_copy(block);
            }
        }
        self.evictor.end_batch();
    }

    /// Drops the references that pins held. The evictor decides their order.
    pub fn decref_unpinned(&mut self, blocks: Vec<BlockId>) {
        for Batch { queue, blocks } in self.evictor.on_unpin(blocks) {
            blocks.iter().for_each(|&it| self.decref_into(it, queue));
            self.evictor.end_batch();
        }
    }

    /// Moves a request's reference from one node of the tree to another.
    #[inline]
    pub fn move_node_ref(&mut self, from: NodeId, to: NodeId) {
        self.tree.move_ref(from, to);
        let (evictor, context) = self.evictor_mut();
        evictor.on_node_released(from, &context);
    }

    // Keys

    /// Finds or adds the node for a longer prefix. The caller gives a new node a block or a child.
    #[inline]
    pub fn descend(&mut self, parent: NodeId, hash: &BlockHash) -> NodeId {
        self.tree.descend(parent, hash)
    }

    /// Adds keys to a block that is in use, so that lookups find it.
    #[inline]
    pub fn publish(&mut self, block: BlockId, added: Keys) {
        let old = self.blocks.keys(block);
        let new = Some(old.map_or(added, |old| old.and(added)));
        self.blocks.set_keys(block, new);
        self.tree.rekey(block, old, new);
        if self.copies.is_some() {
            self.supersede_in_tiers(block, old, added.longest());
            if self.tree.origins().is_kept(added.longest().node) {
                self.bar_from_tiers(block);
            }
        }
    }

    /// Lets lookups find `to` in place of `from`. Both are in use.
    pub fn move_keys(&mut self, from: BlockId, to: BlockId) {
        if let Some(keys) = self.blocks.keys(from) {
            self.publish(to, keys);
            self.unpublish(from);
        }
    }

    /// Hides a block from lookups. If it is evictable, that evicts it.
    pub fn unpublish(&mut self, block: BlockId) {
        if self.blocks.is_evictable(block) {
            self.evict(block);
        } else if let Some(keys) = self.blocks.keys(block) {
            self.blocks.set_keys(block, None);
            self.evictor.forget_extra(block);
            self.remove_keys(block, keys);
        }
    }

    #[inline(never)]
    fn remove_keys(&mut self, block: BlockId, keys: Keys) {
        self.drop_copy(block, keys);
        self.tree.rekey(block, Some(keys), None);
        let (evictor, context) = self.evictor_mut();
        evictor.on_node_released(keys.full, &context);
        evictor.on_node_released(keys.partial, &context);
    }

    // Eviction

    /// Makes the block with this key the next victim, if it is evictable.
    pub fn demote(&mut self, key: Key) {
        if let Some(block) = (self.tree.block(key)).filter(|&it| self.blocks.is_evictable(it)) {
            self.evictor.demote(block);
        }
    }

    /// Tells the policy that the disk has the block with this key, if that is evictable.
    pub fn set_on_disk(&mut self, key: Key) {
        let block = self.tree.block(key);
        if let Some(block) = block.filter(|&block| self.blocks.is_evictable(block)) {
            self.evictor.set_on_disk(block);
        }
    }

    /// Demotes one of two copies of a prefix: the one that is evictable, or the older if both are.
    fn demote_spare_copy(&mut self, block: BlockId) {
        if self.blocks.is_evictable(block)
            && let Some(keys) = self.blocks.keys(block)
            && let Some(oldest) = self.tree.block(keys.longest())
            && oldest != block
        {
            let is_oldest_spare = self.blocks.is_evictable(oldest);
            (self.evictor).demote(if is_oldest_spare { oldest } else { block });
        }
    }

    /// Hides every block from lookups, wherever it lies. Subscribers get one event for it all.
    fn unpublish_all(&mut self) {
        let was_recording = self.events().stop();
        let (evictor, mut context) = self.evictor_mut();
        evictor.on_reset(&mut context);
        while self.blocks.num_cached() > 0 {
            let victim = self.choose_victim();
            self.evict(victim);
        }
        self.blocks.ids().for_each(|block| self.unpublish(block));
        if was_recording {
            self.events().restart_cleared();
        }
    }

    /// Evicts the block that the policy values least, from the device and every tier.
    #[inline(never)]
    pub fn evict_for_room(&mut self) {
        let victim = self.choose_victim();
        self.evict(victim);
        self.num_evicted += 1;
    }

    fn choose_victim(&mut self) -> BlockId {
        let (evictor, mut context) = self.evictor_mut();
        evictor.choose_victim(&mut context)
    }

    /// Evicts a block, and removes the keys that it loses from the tree.
    fn evict(&mut self, block: BlockId) {
        let keys = self.blocks.evict(block);
        self.evictor.remove(block);
        self.note_evictable(block, false);
        self.remove_keys(block, keys);
    }

    /// Evicts a block, and records why, so that a later miss on it is counted under that cause.
    fn lose(&mut self, block: BlockId, loss: Loss) {
        let keys = self.blocks.keys(block).expect("the block is evictable");
        self.losses
            .push((*self.tree.hash(keys.longest().node), loss));
        self.evict(block);
    }

    /// Lets the new block `to` stand for `from` in every way, and returns `from` to the allocator.
    fn transfer(&mut self, from: BlockId, to: BlockId) {
        let keys = self.blocks.keys(from);
        self.evictor
            .replace(from, to, self.blocks.is_evictable(from));
        self.blocks.transfer(from, to);
        self.tree.rekey(to, None, keys);
        self.tree.rekey(from, keys, None);
    }

    /// Checks the blocks, the tree and the policy against each other, and against the references
    /// that the rest of the cache holds to blocks and to nodes.
    pub fn check_integrity(
        &self,
        block_refs: impl Iterator<Item = BlockId>,
        node_refs: impl Iterator<Item = NodeId>,
    ) -> Result<()> {
        let num_blocks = self.blocks.ids().len();
        let mut refs = vec![0; num_blocks];
        let copies = self.copies.iter().flat_map(Copies::stored_blocks);
        (block_refs.chain(copies)).for_each(|block| refs[block as usize] += 1);
        let node_refs: Vec<_> = node_refs.chain(self.evictor.node_refs()).collect();
        let mut keys = vec![None::<Keys>; num_blocks];
        for (block, found) in self.tree.check_integrity(&node_refs)? {
            let known = &mut keys[block as usize];
            let both = known.map_or(found, |known| known.and(found));
            ensure!(
                known.is_none_or(|known| found.and(known) == both),
                Corrupt,
                "block {block} is in the tree twice"
            );
            *known = Some(both);
        }
        self.blocks.check_integrity(&refs, &keys)?;

        let mut ordered = self.evictor.order();
        ordered.sort_unstable();
        let evictable = self.blocks.ids().filter(|&it| self.blocks.is_evictable(it));
        ensure!(
            evictable.eq(ordered),
            Corrupt,
            "the eviction policy's blocks are not the evictable blocks"
        );
        (self.copies.iter()).try_for_each(|copies| copies.check_integrity(&self.blocks))?;
        self.check_kept_blocks()?;
        self.evictor.check_integrity(&self.blocks, &self.tree)
    }
}

#[cfg(test)]
mod tests {
    use std::iter::empty;

    use super::*;
    use crate::ids::ROOT;

    /// What the check says of a pool with block 1 evictable and block 2 in use, after `damage`.
    fn verdict(damage: impl FnOnce(&mut Pool)) -> String {
        let mut pool = Pool::new(&Layout::dense(4, 1).unwrap(), Eviction::Lru);
        let (cached, in_use) = (pool.alloc(), pool.alloc());
        let node = pool.descend(ROOT, &[1; 32]);
        pool.publish(cached, Keys::one(Key { node, group: 0 }, false));
        pool.decref(cached);
        assert_eq!(pool.check_integrity([in_use].into_iter(), empty()), Ok(()));
        damage(&mut pool);
        let result = pool.check_integrity([in_use].into_iter(), empty());
        result.unwrap_err().to_string()
    }

    #[test]
    fn the_check_names_each_kind_of_damage() {
        let stale_hash = verdict(|pool| _ = pool.blocks.evict(1));
        assert!(stale_hash.contains("1 is Empty, but it has 0 references and the tree has Some"));
        assert!(verdict(|pool| pool.decref(2)).contains("2 is Empty, but it has 1 references"));
        assert!(verdict(|pool| pool.incref(1)).contains("but it has 0 references"));
        assert!(verdict(|pool| pool.evictor.remove(1)).contains("policy"));
        assert!(verdict(|pool| pool.tree.move_ref(ROOT, 1)).contains("references"));
        assert!(verdict(|pool| _ = pool.descend(ROOT, &[2; 32])).contains("leaked"));
    }
}
