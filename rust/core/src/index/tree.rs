//! The prefix tree, a radix tree of block hashes that all groups share.
//!
//! A node stands for a prefix, and its edge is the chained hash of that prefix. As in any radix
//! tree, only forks cost a search: a node links straight to its first child, and further children
//! go into a hash table. So an unbranched path is a linked list. It grows, shrinks and forks
//! without being split or copied, and node ids stay valid throughout.
//!
//! For example, the prompts `abc` and `abd` make four nodes. `a`, `ab` and `abc` are each a first
//! child, and only `abd` is in the hash table.

use std::hash::BuildHasher;
use std::iter::{repeat_n, successors};

use hashbrown::{DefaultHashBuilder, HashTable};

use super::events::{Event, EventLog};
use super::hash_index::HashIndex;
use super::origins::Origins;
use crate::block_list::{BlockList, Links};
use crate::chain::BlockHash;
use crate::config::{Layout, TierIds};
use crate::error::{Error, Result, ensure};
use crate::ids::{BlockId, GroupId, Key, Keys, NodeId, ROOT};

#[derive(Default)]
struct Node {
    hash: BlockHash,
    parent: NodeId,
    /// The child that is found with no search, or [`ROOT`] if there is none.
    first_child: NodeId,
    /// The number of other children.
    forks: u32,
    /// The number of references, from requests that will publish below it and from soft pins.
    refs: u32,
}

/// A node lives while it has a block, a child or a reference.
pub struct PrefixTree {
    nodes: Vec<Node>,
    vacant: Vec<NodeId>,
    forks: HashTable<NodeId>,
    fork_hasher: DefaultHashBuilder,
    /// The blocks of each node and group: the device's from the oldest, and then each tier's.
    /// Requests that compute the same prefix side by side each publish a copy.
    copies: Vec<BlockList>,
    /// The links of `copies`. A block's partial key is linked under its id plus `num_blocks`.
    links: Links,
    num_blocks: BlockId,
    tiers: TierIds,
    num_groups: usize,
    hash_index: Option<HashIndex>,
    origins: Origins,
    events: EventLog,
}

impl PrefixTree {
    pub fn new(layout: &Layout) -> Self {
        let (num_blocks, num_groups) = (layout.total_blocks(), layout.groups.len());
        let keys_per_block = 1 + usize::from(layout.settings.partial_hash_hits);
        Self {
            nodes: vec![Node::default()],
            vacant: Vec::new(),
            forks: HashTable::new(),
            fork_hasher: DefaultHashBuilder::default(),
            copies: vec![BlockList::EMPTY; num_groups],
            links: Links::new(num_blocks * keys_per_block),
            num_blocks: num_blocks as BlockId,
            tiers: layout.tiers,
            num_groups,
            hash_index: None,
            origins: Origins::default(),
            events: EventLog::default(),
        }
    }

    pub fn events(&mut self) -> &mut EventLog {
        &mut self.events
    }

    pub fn origins(&self) -> &Origins {
        &self.origins
    }

    pub fn origins_mut(&mut self) -> &mut Origins {
        &mut self.origins
    }

    /// Every node but the root, in no order.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        (1..self.nodes.len() as NodeId).filter(|&node| self.is_needed(node))
    }

    /// Records an event about the prefix that a node stands for.
    pub fn record(&mut self, node: NodeId, event: impl FnOnce(BlockHash) -> Event) {
        self.events.record(|| event(self.nodes[node as usize].hash));
    }

    pub fn enable_hash_index(&mut self) -> Result<()> {
        ensure!(
            self.nodes.len() == 1,
            InvalidArgument,
            "only an unused cache can start to serve a connector"
        );
        self.hash_index = Some(HashIndex::default());
        Ok(())
    }

    /// The device's oldest block of `group` at the node with this hash.
    pub fn find(&self, hash: &BlockHash, group: GroupId) -> Result<Option<BlockId>> {
        let unprepared = || Error::InvalidArgument("this cache serves no connector".into());
        let candidates = (self.hash_index.as_ref().ok_or_else(unprepared)?).candidates(hash);
        let mut nodes = candidates.filter(|&node| self.hash(node) == hash);
        Ok(nodes.find_map(|node| self.device_block(Key { node, group })))
    }

    /// The number of hashes that lead to `node`. It takes as many steps, unless there is a hash
    /// index.
    pub fn depth(&self, node: NodeId) -> usize {
        let hash_index = self.hash_index.as_ref();
        hash_index.map_or_else(|| self.upwards(node).count(), |it| it.depth(node))
    }

    pub fn hash(&self, node: NodeId) -> &BlockHash {
        &self.node(node).hash
    }

    /// Whether a node id that the caller holds no reference to still stands for this prefix.
    pub fn is_live_with(&self, node: NodeId, hash: &BlockHash) -> bool {
        self.hash(node) == hash && self.is_needed(node)
    }

    pub fn ancestor(&self, node: NodeId, generations: usize) -> NodeId {
        (0..generations).fold(node, |node, _| self.node(node).parent)
    }

    /// The node and its ancestors, without the root.
    pub fn upwards(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        successors(Some(node), |&it| Some(self.node(it).parent)).take_while(|&it| it != ROOT)
    }

    /// The nodes after the root, down to `node`.
    pub fn path_to(&self, node: NodeId) -> Vec<NodeId> {
        let mut path: Vec<_> = self.upwards(node).collect();
        path.reverse();
        path
    }

    /// The node itself, or if it has just been removed, the nearest ancestor that has not.
    pub fn nearest_live(&self, node: NodeId) -> NodeId {
        self.upwards(node)
            .find(|&it| self.is_needed(it))
            .unwrap_or(ROOT)
    }

    pub fn has_child(&self, node: NodeId) -> bool {
        self.node(node).first_child != ROOT || self.node(node).forks > 0
    }

    /// Whether three or more cached prefixes branch here. Two may be only one conversation's retry.
    pub fn is_branch_point(&self, node: NodeId) -> bool {
        self.node(node).forks + u32::from(self.node(node).first_child != ROOT) > 2
    }

    pub fn has_refs(&self, node: NodeId) -> bool {
        self.node(node).refs > 0
    }

    pub fn child(&self, parent: NodeId, hash: &BlockHash) -> Option<NodeId> {
        let &Node {
            first_child, forks, ..
        } = self.node(parent);
        if first_child != ROOT && self.hash(first_child) == hash {
            return Some(first_child);
        }
        if forks == 0 {
            return None;
        }
        let is_match = |&fork: &NodeId| self.node(fork).edge() == (parent, hash);
        let bucket = self.fork_hasher.hash_one((parent, hash));
        self.forks.find(bucket, is_match).copied()
    }

    /// Finds or adds a child. The caller gives a new one a block, a child or a reference.
    pub fn descend(&mut self, parent: NodeId, hash: &BlockHash) -> NodeId {
        if let Some(child) = self.child(parent, hash) {
            return child;
        }
        let child = self.vacant.pop().unwrap_or_else(|| self.grow());
        *self.node_mut(child) = Node {
            hash: *hash,
            parent,
            ..Node::default()
        };
        if self.node(parent).first_child == ROOT {
            self.node_mut(parent).first_child = child;
        } else {
            self.node_mut(parent).forks += 1;
            let bucket = |&id: &NodeId| self.fork_hasher.hash_one(self.nodes[id as usize].edge());
            self.forks.insert_unique(bucket(&child), child, bucket);
        }
        if let Some(hash_index) = &mut self.hash_index {
            hash_index.add(child, parent, |id| &self.nodes[id as usize].hash);
        }
        self.origins.add(child, parent);
        child
    }

    /// Moves a reference from one node to another. The root needs none, so it stands for "none".
    pub fn move_ref(&mut self, from: NodeId, to: NodeId) {
        if to != ROOT {
            self.node_mut(to).refs += 1;
        }
        if from != ROOT {
            self.node_mut(from).refs -= 1;
            self.prune(from);
        }
    }

    /// The device's oldest block with these contents, or else that of the cheapest tier.
    pub fn block(&self, key: Key) -> Option<BlockId> {
        let link = self.copies[self.list_index(key)].oldest()?;
        Some(self.block_of(link))
    }

    /// Every block with these contents.
    pub fn blocks(&self, key: Key) -> impl Iterator<Item = BlockId> {
        let links = self.links.iter(self.copies[self.list_index(key)]);
        links.map(|link| self.block_of(link))
    }

    pub fn device_block(&self, key: Key) -> Option<BlockId> {
        (self.block(key)).filter(|&block| self.tiers.tier_of(block).is_none())
    }

    /// The block with these contents in the cheapest tier that has one.
    pub fn tier_block(&self, key: Key) -> Option<BlockId> {
        let link = self.first_link_from(key, self.tiers.all().start)?;
        Some(self.block_of(link))
    }

    /// A key's first link that is in a tier, and in none cheaper than that of `block`.
    fn first_link_from(&self, key: Key, block: BlockId) -> Option<BlockId> {
        if self.tiers.all().is_empty() {
            return None;
        }
        let tier_of = |link| self.tiers.tier_of(self.block_of(link));
        let mut links = self.links.iter(self.copies[self.list_index(key)]);
        links.find(|&link| tier_of(link).is_some() && tier_of(link) >= tier_of(block))
    }

    fn block_of(&self, link: BlockId) -> BlockId {
        link.checked_sub(self.num_blocks).unwrap_or(link)
    }

    /// Whether more than one block has these contents.
    pub fn has_copies(&self, key: Key) -> bool {
        let list = self.copies[self.list_index(key)];
        self.links.iter(list).nth(1).is_some()
    }

    /// Changes the keys under which `block` is found.
    #[inline(never)]
    pub fn rekey(&mut self, block: BlockId, old: Option<Keys>, new: Option<Keys>) {
        let Some(Keys { group, .. }) = old.or(new) else {
            return;
        };
        let nodes = |keys: Option<Keys>| keys.map_or([ROOT; 2], |keys| [keys.full, keys.partial]);
        let (old, new) = (nodes(old), nodes(new));
        self.relink(block, group, old[0], new[0]);
        self.relink(block + self.num_blocks, group, old[1], new[1]);
    }

    #[inline]
    fn relink(&mut self, link: BlockId, group: GroupId, from: NodeId, to: NodeId) {
        if from == to {
            return;
        }
        let block = self.block_of(link);
        if from != ROOT {
            let key = Key { node: from, group };
            let list = self.list_index(key);
            self.links.remove(&mut self.copies[list], link);
            if self.tiers.tier_of(block).is_none() && self.device_block(key).is_none() {
                self.record(from, |hash| Event::Removed { group, hash });
            }
        }
        if to != ROOT {
            let key = Key { node: to, group };
            let list = self.list_index(key);
            match self.first_link_from(key, block) {
                Some(next) => self.links.insert_before(&mut self.copies[list], next, link),
                None => self.links.push(&mut self.copies[list], link),
            }
        }
        self.prune(from);
    }

    /// Removes `node`, then each ancestor, for as long as nothing keeps them alive.
    fn prune(&mut self, mut node: NodeId) {
        while node != ROOT && !self.is_needed(node) {
            let parent = self.node(node).parent;
            if self.node(parent).first_child == node {
                self.node_mut(parent).first_child = ROOT;
            } else {
                self.node_mut(parent).forks -= 1;
                let bucket = self.fork_hasher.hash_one(self.node(node).edge());
                let entry = self.forks.find_entry(bucket, |&fork| fork == node);
                entry.expect("every other child is in the table").remove();
            }
            if let Some(hash_index) = &mut self.hash_index {
                hash_index.remove(node, &self.nodes[node as usize].hash);
            }
            self.origins.remove(node);
            self.vacant.push(node);
            node = parent;
        }
    }

    fn is_needed(&self, id: NodeId) -> bool {
        let has_block = || self.keys(id).any(|key| self.block(key).is_some());
        self.has_child(id) || self.has_refs(id) || has_block()
    }

    fn grow(&mut self) -> NodeId {
        if self.nodes.len() == self.nodes.capacity() {
            // Nodes are most of a block's cost, so doubling would waste too much.
            let extra = self.nodes.len() / 4 + 64;
            self.nodes.reserve_exact(extra);
            self.copies.reserve_exact(extra * self.num_groups);
        }
        self.nodes.push(Node::default());
        self.copies
            .extend(repeat_n(BlockList::EMPTY, self.num_groups));
        NodeId::try_from(self.nodes.len() - 1).expect("2^32 nodes do not fit in memory")
    }

    fn keys(&self, node: NodeId) -> impl Iterator<Item = Key> {
        (0..self.num_groups as GroupId).map(move |group| Key { node, group })
    }

    fn list_index(&self, key: Key) -> usize {
        key.node as usize * self.num_groups + key.group as usize
    }

    /// Checks the tree's shape against the references to its nodes, and lists every block in it.
    pub fn check_integrity(&self, refs: &[NodeId]) -> Result<Vec<(BlockId, Keys)>> {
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
        let mut num_refs = vec![0; self.nodes.len()];
        for &id in refs.iter().filter(|&&id| id != ROOT) {
            ensure!(
                is_live[id as usize],
                Corrupt,
                "vacant node {id} has a reference"
            );
            num_refs[id as usize] += 1;
        }

        let mut blocks = Vec::new();
        for id in live() {
            let node = self.node(id);
            let counted = (node.forks + u32::from(node.first_child != ROOT), node.refs);
            let found = (children[id as usize], num_refs[id as usize]);
            ensure!(
                counted == found,
                Corrupt,
                "node {id} miscounts its children or references"
            );
            for key in self.keys(id) {
                let copies = self.links.iter(self.copies[self.list_index(key)]);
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
            "the table of forks is stale"
        );
        let mut hash_index = self.hash_index.iter();
        ensure!(
            hash_index.all(|it| it.len() + 1 == live().count()),
            Corrupt,
            "the hash index is stale"
        );
        Ok(blocks)
    }

    fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }

    fn node_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id as usize]
    }
}

impl Node {
    fn edge(&self) -> (NodeId, &BlockHash) {
        (self.parent, &self.hash)
    }
}
