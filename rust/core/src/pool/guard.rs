//! What adaptive eviction must know of the tree: a block is worth nothing without those before
//! it, and attention is worth nothing without a state after it.
//!
//! A block is *guarded* while a longer prefix, a state or a claim depends on it. A run with a
//! guarded tail is parked, and is taken back when the guard goes.

use super::{Pool, Slot};
use crate::error::ensure;
use crate::eviction::{Policy, Shelf};
use crate::tree::{Key, NodeId, ROOT};
use crate::{BlockId, LayerKind, Layout, Result};

/// The parts that the groups play in a hit.
pub struct Roles {
    /// By group: if a hit needs all its blocks, at how many nodes a hit can end in one of them.
    dense: Vec<Option<usize>>,
    /// The groups that must have a block just where a hit ends.
    sparse: Vec<u16>,
}

impl Roles {
    pub fn new(layout: &Layout) -> Self {
        let dense = layout
            .groups
            .iter()
            .map(|group| (group.is_dense()).then(|| group.block_size.div_ceil(layout.alignment)));
        let sparse = layout.cached_groups().filter(|(_, group)| {
            group.is_state() || matches!(group.kind, LayerKind::SlidingWindow(_))
        });
        Self {
            dense: dense.collect(),
            sparse: sparse.map(|(id, _)| id).collect(),
        }
    }
}

impl Pool {
    /// Moves a pin of a request or a claim.
    #[inline]
    pub fn move_pin(&mut self, from: NodeId, to: NodeId) {
        self.tree.move_pin(from, to);
        self.review(from);
    }

    /// When every idle block is guarded, claims give way. So none can make an allocation fail.
    pub(super) fn choose_victim(&mut self) -> BlockId {
        loop {
            if let Some(block) = self.policy.victim() {
                let is_guarded = self.policy.is_adaptive() && self.is_guarded(block);
                match self.policy.adaptive() {
                    Some(adaptive) if is_guarded => adaptive.set_parked(block, true),
                    _ => return block,
                }
            } else if let Some(node) = self.claims.give_way() {
                self.move_pin(node, ROOT);
            } else {
                let parked = self.policy.adaptive().and_then(|it| it.parked().next());
                return parked.expect("a block is idle");
            }
        }
    }

    /// `node` has lost a block or a pin, and may be gone.
    #[inline]
    pub(super) fn review(&mut self, node: NodeId) {
        if node != ROOT && self.policy.is_adaptive() {
            self.review_survivor(self.tree.survivor(node));
        }
    }

    fn review_survivor(&mut self, node: NodeId) {
        for group in 0..self.roles.dense.len() as u16 {
            // Of several copies none is guarded, so the last one is reviewed in its turn.
            if let Some(block) = self.tree.block(Key { node, group })
                && self.refs(block) == 0
                && !self.is_guarded(block)
            {
                if self.is_stranded(block) {
                    self.policy.demote(block);
                }
                if let Some(adaptive) = self.policy.adaptive() {
                    adaptive.set_parked(block, false);
                }
            }
        }
    }

    /// Blocks that become idle from now on start a new run on `shelf`.
    pub fn fill(&mut self, shelf: Shelf) {
        if let Some(adaptive) = self.policy.adaptive() {
            adaptive.fill(shelf);
        }
    }

    /// One copy is enough, so of two the one that is idle goes first, or else the older.
    pub fn demote_spare_copy(&mut self, block: BlockId) {
        if let Slot::Idle { keys } = self.slots[block as usize]
            && let Some(oldest) = self.tree.block(keys.last_key())
            && oldest != block
        {
            self.policy.demote(if self.refs(oldest) == 0 {
                oldest
            } else {
                block
            });
        }
    }

    fn is_guarded(&self, block: BlockId) -> bool {
        let keys = self.keys(block).expect("an idle block has a key");
        let (node, is_dense) = (keys.last(), self.roles.dense[keys.group as usize].is_some());
        let is_needed = self.tree.is_pinned(node)
            || self.tree.is_pinned(keys.inside)
            || (is_dense && (self.tree.has_child(node) || self.has_sparse_block(node)));
        is_needed && !self.tree.has_copies(keys.last_key())
    }

    /// Whether a block that nothing guards is attention in which no hit can end.
    fn is_stranded(&self, block: BlockId) -> bool {
        let keys = self.keys(block).expect("an idle block has a key");
        let Some(num_ends) = self.roles.dense[keys.group as usize] else {
            return false;
        };
        let mut ends = self.tree.upwards(keys.last()).take(num_ends);
        !self.roles.sparse.is_empty()
            && !ends.any(|node| self.has_sparse_block(node))
            && !self.tree.has_child(keys.last())
    }

    fn has_sparse_block(&self, node: NodeId) -> bool {
        let mut groups = self.roles.sparse.iter();
        groups.any(|&group| self.tree.block(Key { node, group }).is_some())
    }

    pub(super) fn check_parked(&self) -> Result<()> {
        if let Policy::Adaptive(adaptive) = &self.policy {
            for block in adaptive.parked() {
                let has_copies = self
                    .keys(block)
                    .is_some_and(|it| self.tree.has_copies(it.last_key()));
                ensure!(
                    self.is_guarded(block) || has_copies,
                    Corrupt,
                    "block {block} is parked for nothing"
                );
            }
        }
        Ok(())
    }
}
