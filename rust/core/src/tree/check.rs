//! What must always hold of the tree.

use super::{Keys, NodeId, PrefixTree, ROOT};
use crate::error::ensure;
use crate::{BlockId, Result};

impl PrefixTree {
    /// Checks the tree's shape against the requests' `pins`, and lists every block in it.
    pub fn check_integrity(&self, pins: &[NodeId]) -> Result<Vec<(BlockId, Keys)>> {
        let mut is_live = vec![true; self.nodes.len()];
        for &id in &self.vacant {
            ensure!(is_live[id as usize], Corrupt, "node {id} is vacant twice");
            is_live[id as usize] = false;
        }
        let live = || (0..self.nodes.len() as NodeId).filter(|&id| is_live[id as usize]);

        let mut children = vec![0; self.nodes.len()];
        for id in live().skip(1) {
            let (parent, hash) = self.node(id).edge();
            let reachable = is_live[parent as usize] && self.child(parent, hash) == Some(id);
            ensure!(reachable, Corrupt, "node {id} cannot be reached");
            ensure!(self.is_needed(id), Corrupt, "node {id} has leaked");
            children[parent as usize] += 1;
        }
        let mut pinned = vec![0; self.nodes.len()];
        for &id in pins.iter().filter(|&&id| id != ROOT) {
            ensure!(
                is_live[id as usize],
                Corrupt,
                "a request pins vacant node {id}"
            );
            pinned[id as usize] += 1;
        }

        let mut blocks = Vec::new();
        for id in live() {
            let node = self.node(id);
            let counted = (node.forks + u32::from(node.heir != ROOT), node.pins);
            let found = (children[id as usize], pinned[id as usize]);
            ensure!(
                counted == found,
                Corrupt,
                "node {id} miscounts its children or pins"
            );
            for key in self.keys(id) {
                let copies = self.links.iter(self.copies[self.ring_index(key)]);
                blocks.extend(copies.map(|link| {
                    let keys = Keys::one(key, link >= self.num_blocks);
                    (link % self.num_blocks, keys)
                }));
            }
        }
        let num_forks: usize = live().map(|id| self.node(id).forks as usize).sum();
        ensure!(
            num_forks == self.forks.len(),
            Corrupt,
            "the fork index is stale"
        );
        let mut directory = self.directory.iter();
        ensure!(
            directory.all(|it| it.len() + 1 == live().count()),
            Corrupt,
            "the directory is stale"
        );
        Ok(blocks)
    }
}
