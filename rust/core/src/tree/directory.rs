//! Finds a node of the tree from its hash alone, as only connectors need to.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::NodeId;
use crate::BlockHash;

#[derive(Default)]
pub struct Directory {
    nodes: HashTable<NodeId>,
    hasher: DefaultHashBuilder,
    /// By node: how many hashes lead to it.
    depths: Vec<u32>,
}

impl Directory {
    pub fn add<'a>(
        &mut self,
        node: NodeId,
        parent: NodeId,
        hash_of: impl Fn(NodeId) -> &'a BlockHash,
    ) {
        let bucket = |&id: &NodeId| self.hasher.hash_one(hash_of(id));
        self.nodes.insert_unique(bucket(&node), node, bucket);
        if self.depths.len() <= node as usize {
            self.depths.resize(node as usize + 1, 0);
        }
        self.depths[node as usize] = self.depths[parent as usize] + 1;
    }

    pub fn remove(&mut self, node: NodeId, hash: &BlockHash) {
        let entry = (self.nodes).find_entry(self.hasher.hash_one(hash), |&it| it == node);
        entry.expect("every node is in the directory").remove();
    }

    /// The nodes with this hash, and perhaps others.
    pub fn candidates(&self, hash: &BlockHash) -> impl Iterator<Item = NodeId> {
        self.nodes.iter_hash(self.hasher.hash_one(hash)).copied()
    }

    pub fn depth(&self, node: NodeId) -> usize {
        self.depths[node as usize] as usize
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }
}
