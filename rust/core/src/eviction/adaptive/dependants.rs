//! Which evictable blocks others depend on. Evicting one of those would waste the others.
//!
//! A hit needs every attention block from the first, and a state or a window just where it ends.
//! So a longer prefix depends on the attention before it, and a state on the attention that it
//! serves. Whatever holds a reference to a node depends on that node's blocks.

use crate::blocks::Blocks;
use crate::config::{Group, Layout};
use crate::ids::{BlockId, GroupId, Key, NodeId};
use crate::index::PrefixTree;

pub struct Dependants {
    /// For each dense group, the number of nodes at which a hit can end in one of its blocks.
    hit_ends_per_block: Vec<Option<usize>>,
    /// The groups of states and sliding windows, which must have a block just where a hit ends.
    sparse_groups: Vec<GroupId>,
}

impl Dependants {
    pub fn new(layout: &Layout) -> Self {
        let hit_ends =
            |it: &Group| (it.is_dense()).then(|| it.block_size.div_ceil(layout.alignment));
        Self {
            hit_ends_per_block: layout.groups.iter().map(hit_ends).collect(),
            sparse_groups: layout.checkpoint_groups().map(|(id, _)| id).collect(),
        }
    }

    /// Whether anything depends on an evictable block, and no copy of it could serve instead.
    pub fn exist(&self, block: BlockId, blocks: &Blocks, tree: &PrefixTree) -> bool {
        let keys = blocks.keys(block).expect("an evictable block has a key");
        let node = keys.longest().node;
        let is_dense = self.hit_ends_per_block[keys.group as usize].is_some();
        let is_needed = tree.has_refs(node)
            || tree.has_refs(keys.partial)
            || (is_dense && (tree.has_child(node) || self.has_sparse_block(node, tree)));
        is_needed && !tree.has_copies(keys.longest())
    }

    /// Whether a block is attention that no hit can reach, since no state or window ends in it or
    /// after it.
    pub fn is_unreachable(&self, block: BlockId, blocks: &Blocks, tree: &PrefixTree) -> bool {
        let key = (blocks.keys(block).expect("an evictable block has a key")).longest();
        let Some(num_ends) = self.hit_ends_per_block[key.group as usize] else {
            return false;
        };
        let mut ends = tree.upwards(key.node).take(num_ends);
        !self.sparse_groups.is_empty()
            && !ends.any(|node| self.has_sparse_block(node, tree))
            && !tree.has_child(key.node)
    }

    fn has_sparse_block(&self, node: NodeId, tree: &PrefixTree) -> bool {
        let mut groups = self.sparse_groups.iter();
        groups.any(|&group| tree.block(Key { node, group }).is_some())
    }
}
