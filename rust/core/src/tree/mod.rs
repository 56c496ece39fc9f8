//! The radix tree of cached prefixes, which all groups share.
//!
//! A node stands for a prefix, and its edge is the chained hash of that prefix. As in any radix
//! tree, only forks cost a search: a node links straight to one child, its heir, and further
//! children go into an index. An unbranched run is thus a linked list. It grows, shrinks and
//! forks without being split or copied, and node ids stay valid throughout.

mod check;
mod directory;

use std::hash::BuildHasher;
use std::iter::{repeat_n, successors};

use directory::Directory;
use hashbrown::{DefaultHashBuilder, HashTable};

use crate::error::ensure;
use crate::ring::{Links, Ring};
use crate::{BlockHash, BlockId, Change, Error, Layout, Result};

pub type NodeId = u32;

/// The empty prefix. It is no one's child, so as an heir it means "none".
pub const ROOT: NodeId = 0;

/// What a published block holds: one group's part of the end of one prefix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Key {
    pub node: NodeId,
    pub group: u16,
}

/// The keys of one block. [`ROOT`] stands for none.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Keys {
    pub group: u16,
    /// The prefix that ends with the block.
    pub end: NodeId,
    /// A prefix that ends inside it.
    pub inside: NodeId,
}

impl Keys {
    pub fn one(Key { node, group }: Key, is_inside: bool) -> Self {
        let (end, inside) = if is_inside {
            (ROOT, node)
        } else {
            (node, ROOT)
        };
        Self { group, end, inside }
    }

    /// The longer of its prefixes.
    pub fn last(self) -> NodeId {
        if self.end == ROOT {
            self.inside
        } else {
            self.end
        }
    }

    pub fn last_key(self) -> Key {
        let (node, group) = (self.last(), self.group);
        Key { node, group }
    }

    /// Both sets of keys. Where both have one, it is `newer`'s.
    pub fn and(self, newer: Self) -> Self {
        let pick = |old, new| if new == ROOT { old } else { new };
        Self {
            end: pick(self.end, newer.end),
            inside: pick(self.inside, newer.inside),
            ..newer
        }
    }
}

#[derive(Default)]
struct Node {
    hash: BlockHash,
    parent: NodeId,
    heir: NodeId,
    /// Children besides the heir.
    forks: u32,
    /// Requests that will publish their next block below this node.
    pins: u32,
}

/// A node lives while it has a block, a child or a pin.
pub struct PrefixTree {
    nodes: Vec<Node>,
    vacant: Vec<NodeId>,
    forks: HashTable<NodeId>,
    fork_hasher: DefaultHashBuilder,
    /// For each node and group, the blocks with those contents. Requests that compute the same
    /// prefix side by side each publish a copy.
    copies: Vec<Ring>,
    /// A block's second key is linked as the block `num_blocks` further on.
    links: Links,
    num_blocks: BlockId,
    num_groups: usize,
    directory: Option<Directory>,
    pub journal: Option<Vec<Change>>,
}

impl PrefixTree {
    pub fn new(layout: &Layout) -> Self {
        let (num_blocks, num_groups) = (layout.num_blocks, layout.groups.len());
        let keys_per_block = 1 + usize::from(layout.settings.hits_inside_blocks);
        Self {
            nodes: vec![Node::default()],
            vacant: Vec::new(),
            forks: HashTable::new(),
            fork_hasher: DefaultHashBuilder::default(),
            copies: vec![Ring::EMPTY; num_groups],
            links: Links::new(num_blocks * keys_per_block),
            num_blocks: num_blocks as BlockId,
            num_groups,
            directory: None,
            journal: None,
        }
    }

    pub fn open_directory(&mut self) -> Result<()> {
        ensure!(
            self.nodes.len() == 1,
            InvalidArgument,
            "only an unused cache can start to serve a connector"
        );
        self.directory = Some(Directory::default());
        Ok(())
    }

    /// The oldest block of `group` at the node with this hash.
    pub fn find(&self, hash: &BlockHash, group: u16) -> Result<Option<BlockId>> {
        let unprepared = || Error::InvalidArgument("this cache serves no connector".into());
        let candidates = (self.directory.as_ref().ok_or_else(unprepared)?).candidates(hash);
        let mut nodes = candidates.filter(|&node| self.hash(node) == hash);
        Ok(nodes.find_map(|node| self.block(Key { node, group })))
    }

    /// How many hashes lead to `node`. Takes as many steps, unless there is a directory.
    pub fn depth(&self, node: NodeId) -> usize {
        let directory = self.directory.as_ref();
        directory.map_or_else(|| self.upwards(node).count(), |it| it.depth(node))
    }

    pub fn hash(&self, node: NodeId) -> &BlockHash {
        &self.node(node).hash
    }

    /// Whether a node id that nothing has pinned still stands for this prefix.
    pub fn is_live_with(&self, node: NodeId, hash: &BlockHash) -> bool {
        self.hash(node) == hash && self.is_needed(node)
    }

    pub fn ancestor(&self, node: NodeId, generations: usize) -> NodeId {
        (0..generations).fold(node, |node, _| self.node(node).parent)
    }

    /// `node` and its ancestors, without the root.
    pub fn upwards(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        successors(Some(node), |&it| Some(self.node(it).parent)).take_while(|&it| it != ROOT)
    }

    /// The nodes after the root, down to `node`.
    pub fn path_to(&self, node: NodeId) -> Vec<NodeId> {
        let mut path: Vec<_> = self.upwards(node).collect();
        path.reverse();
        path
    }

    /// `node`, or if it has just been removed, the nearest ancestor that has not.
    pub fn survivor(&self, node: NodeId) -> NodeId {
        self.upwards(node)
            .find(|&it| self.is_needed(it))
            .unwrap_or(ROOT)
    }

    pub fn has_child(&self, node: NodeId) -> bool {
        self.node(node).heir != ROOT || self.node(node).forks > 0
    }

    /// Whether three or more cached prefixes part here. Two may be one conversation's retry.
    pub fn is_crossroads(&self, node: NodeId) -> bool {
        self.node(node).forks + u32::from(self.node(node).heir != ROOT) > 2
    }

    pub fn is_pinned(&self, node: NodeId) -> bool {
        self.node(node).pins > 0
    }

    pub fn child(&self, parent: NodeId, hash: &BlockHash) -> Option<NodeId> {
        let &Node { heir, forks, .. } = self.node(parent);
        if heir != ROOT && self.hash(heir) == hash {
            return Some(heir);
        }
        if forks == 0 {
            return None;
        }
        let is_match = |&fork: &NodeId| self.node(fork).edge() == (parent, hash);
        let bucket = self.fork_hasher.hash_one((parent, hash));
        self.forks.find(bucket, is_match).copied()
    }

    /// Finds or adds a child. The caller gives a new one a block, a child or a pin.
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
        if self.node(parent).heir == ROOT {
            self.node_mut(parent).heir = child;
        } else {
            self.node_mut(parent).forks += 1;
            let bucket = |&id: &NodeId| self.fork_hasher.hash_one(self.nodes[id as usize].edge());
            self.forks.insert_unique(bucket(&child), child, bucket);
        }
        if let Some(directory) = &mut self.directory {
            directory.add(child, parent, |id| &self.nodes[id as usize].hash);
        }
        child
    }

    /// Moves a request's pin. The root needs none, so it stands for "not pinned".
    pub fn move_pin(&mut self, from: NodeId, to: NodeId) {
        if to != ROOT {
            self.node_mut(to).pins += 1;
        }
        if from != ROOT {
            self.node_mut(from).pins -= 1;
            self.prune(from);
        }
    }

    /// The oldest block with these contents.
    pub fn block(&self, key: Key) -> Option<BlockId> {
        let link = self.copies[self.ring_index(key)].oldest()?;
        Some(link.checked_sub(self.num_blocks).unwrap_or(link))
    }

    /// Whether more than one block has these contents.
    pub fn has_copies(&self, key: Key) -> bool {
        let ring = self.copies[self.ring_index(key)];
        self.links.iter(ring).nth(1).is_some()
    }

    /// A block is about to be published under `key`.
    #[inline(never)]
    pub fn note_arrival(&mut self, key: Key, position: usize) {
        if let (None, Some(journal)) = (self.block(key), &mut self.journal) {
            let group = key.group;
            journal.push(Change::Stored { group, position });
        }
    }

    /// Changes the keys under which `block` is found.
    #[inline(never)]
    pub fn rekey(&mut self, block: BlockId, old: Option<Keys>, new: Option<Keys>) {
        let Some(Keys { group, .. }) = old.or(new) else {
            return;
        };
        let nodes = |keys: Option<Keys>| keys.map_or([ROOT; 2], |keys| [keys.end, keys.inside]);
        let (old, new) = (nodes(old), nodes(new));
        self.relink(block, group, old[0], new[0]);
        self.relink(block + self.num_blocks, group, old[1], new[1]);
    }

    #[inline]
    fn relink(&mut self, link: BlockId, group: u16, from: NodeId, to: NodeId) {
        if from == to {
            return;
        }
        if from != ROOT {
            let ring = self.ring_index(Key { node: from, group });
            self.links.remove(&mut self.copies[ring], link);
            if let Some(journal) = &mut self.journal
                && self.copies[ring] == Ring::EMPTY
            {
                let hash = self.nodes[from as usize].hash;
                journal.push(Change::Removed { group, hash });
            }
        }
        if to != ROOT {
            let ring = self.ring_index(Key { node: to, group });
            self.links.push(&mut self.copies[ring], link);
        }
        self.prune(from);
    }

    /// Removes `node`, then each ancestor, for as long as nothing keeps them alive.
    fn prune(&mut self, mut node: NodeId) {
        while node != ROOT && !self.is_needed(node) {
            let parent = self.node(node).parent;
            if self.node(parent).heir == node {
                self.node_mut(parent).heir = ROOT;
            } else {
                self.node_mut(parent).forks -= 1;
                let bucket = self.fork_hasher.hash_one(self.node(node).edge());
                let entry = self.forks.find_entry(bucket, |&fork| fork == node);
                entry.expect("a child is an heir or a fork").remove();
            }
            if let Some(directory) = &mut self.directory {
                directory.remove(node, &self.nodes[node as usize].hash);
            }
            self.vacant.push(node);
            node = parent;
        }
    }

    fn is_needed(&self, id: NodeId) -> bool {
        let has_block = || self.keys(id).any(|key| self.block(key).is_some());
        self.has_child(id) || self.is_pinned(id) || has_block()
    }

    fn grow(&mut self) -> NodeId {
        if self.nodes.len() == self.nodes.capacity() {
            // Nodes are most of a block's cost, so doubling would waste too much.
            let extra = self.nodes.len() / 4 + 64;
            self.nodes.reserve_exact(extra);
            self.copies.reserve_exact(extra * self.num_groups);
        }
        self.nodes.push(Node::default());
        self.copies.extend(repeat_n(Ring::EMPTY, self.num_groups));
        NodeId::try_from(self.nodes.len() - 1).expect("2^32 nodes do not fit in memory")
    }

    fn keys(&self, node: NodeId) -> impl Iterator<Item = Key> {
        (0..self.num_groups as u16).map(move |group| Key { node, group })
    }

    fn ring_index(&self, key: Key) -> usize {
        key.node as usize * self.num_groups + key.group as usize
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
