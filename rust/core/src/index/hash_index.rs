//! The hash index, which finds a node of the tree from its hash alone. Only connectors need it.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use crate::chain::BlockHash;
use crate::ids::NodeId;

#[derive(Default)]
pub struct HashIndex {
    nodes: HashTable<NodeId>,
    hasher: DefaultHashBuilder,
    /// The number of hashes that lead to each node.
    depths: Vec<u32>,
}

impl HashIndex {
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
        entry.expect("every node is in the hash index").remove();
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
