//! Finding a request's longest cached prefix. Nothing here changes the cache.
//!
//! Every group must serve the hit, and a shorter hit can need other blocks of a window or a state.
//! So the groups are asked in turn, each for its longest hit within the last answer, until all
//! agree. For example, attention has 900 tokens of a prompt, and states exist at 512 and at 1,024.
//! Attention answers 900, the states 512, and attention agrees. The hit is 512, and 900 is a
//! *junction*: a prefix that requests share, at which a state would be worth publishing.

use hashbrown::HashSet;

use super::tree::PrefixTree;
use crate::chain::Chain;
use crate::config::{Group, Layout, floor_to};
use crate::error::Result;
use crate::ids::{BlockId, GroupId, Key, NULL_BLOCK, NodeId, ROOT};

/// The longest cached prefix that every group can serve.
#[derive(Debug, PartialEq, Eq)]
pub struct Hit {
    /// The prefix's length.
    pub num_tokens: usize,
    /// Each group's row of blocks for the prefix. A group that is not cached has an empty row.
    pub blocks: Vec<Vec<BlockId>>,
    /// The end of a longer prefix that another request has shared but some group lacks, or 0.
    /// Publishing there lets the next request with that prefix start from it.
    pub junction: usize,
}

/// Where a waiting request's hit last ended. It holds nothing in the cache, so it can be dropped.
#[derive(Debug, Default)]
pub struct LookupCursor {
    num_tokens: usize,
    node: NodeId,
}

impl LookupCursor {
    /// Moves to the end of the request's hit in the leading groups, and returns that position.
    pub(crate) fn advance(
        &mut self,
        layout: &Layout,
        tree: &PrefixTree,
        chain: &(impl Chain + ?Sized),
        max_tokens: usize,
    ) -> Result<usize> {
        let depth = layout.depth_of(self.num_tokens);
        let max_depth = chain.num_hashes().min(layout.depth_of(max_tokens));
        let is_unchanged = depth <= max_depth
            && (depth == 0 || tree.is_live_with(self.node, &chain.hash_at(depth - 1)?))
            && (depth == max_depth || tree.child(self.node, &chain.hash_at(depth)?).is_none());
        if !is_unchanged {
            let path = Path::find(
                layout,
                tree,
                chain,
                max_tokens,
                max_tokens.saturating_add(1),
            )?;
            self.num_tokens = path.longest_shared();
            self.node = path.node_at(self.num_tokens);
        }
        Ok(self.num_tokens)
    }
}

/// The nodes of a request's prefixes, as far as the tree has them.
pub struct Path<'a> {
    layout: &'a Layout,
    tree: &'a PrefixTree,
    /// The root, and then the node of each hash.
    pub nodes: Vec<NodeId>,
    /// The request's length.
    length: usize,
    /// Whether the tiers' blocks count as cached.
    includes_tiers: bool,
    on_disk: Option<OnDisk<'a>>,
}

/// What the disk has of a request's first `max_tokens` tokens. The tree may have no nodes for it.
#[derive(Clone, Copy)]
pub struct OnDisk<'a> {
    /// Each block's group, and the position at which its prefix ends.
    pub places: &'a HashSet<(GroupId, usize)>,
    pub max_tokens: usize,
}

/// What holds a column of a hit: a cached block, or the disk's for the prefix up to a position.
enum Holder {
    Block(BlockId),
    Disk(usize),
}

impl<'a> Path<'a> {
    /// Walks the tree along the first `max_tokens` tokens of a request of `length` tokens.
    pub fn find(
        layout: &'a Layout,
        tree: &'a PrefixTree,
        chain: &(impl Chain + ?Sized),
        max_tokens: usize,
        length: usize,
    ) -> Result<Self> {
        let mut nodes = vec![ROOT];
        for depth in 0..chain.num_hashes().min(layout.depth_of(max_tokens)) {
            match tree.child(nodes[depth], &chain.hash_at(depth)?) {
                Some(node) => nodes.push(node),
                None => break,
            }
        }
        Ok(Self {
            layout,
            tree,
            nodes,
            length,
            includes_tiers: true,
            on_disk: None,
        })
    }

    /// The same path, on which only the device's blocks count as cached.
    pub fn on_device(self) -> Self {
        Self {
            includes_tiers: false,
            ..self
        }
    }

    /// The same path, on which the disk's blocks count towards a hit's length.
    pub fn with_disk(self, on_disk: OnDisk<'a>) -> Self {
        let on_disk = Some(on_disk);
        Self { on_disk, ..self }
    }

    /// The longest prefix that any block could serve.
    fn reach(&self) -> usize {
        (self.on_disk).map_or_else(|| self.num_tokens(), |on_disk| on_disk.max_tokens)
    }

    pub fn num_tokens(&self) -> usize {
        (self.nodes.len() - 1) * self.layout.settings.hash_block_size
    }

    pub fn node_at(&self, position: usize) -> NodeId {
        self.nodes[self.layout.depth_of(position)]
    }

    /// The hit on the device. A prefix that only a tier has is a junction all the same.
    pub fn hit(self) -> Hit {
        let (shared, path) = (self.longest_shared(), self.on_device());
        let num_tokens = path.longest_agreed(path.layout.cached_groups(), shared);
        Hit {
            num_tokens,
            blocks: path.rows(num_tokens),
            junction: if shared > num_tokens { shared } else { 0 },
        }
    }

    /// Each group's row for a hit that all of them serve.
    pub fn rows(&self, hit: usize) -> Vec<Vec<BlockId>> {
        let rows = self.layout.numbered_groups().map(|(id, group)| {
            let row = group.is_cached.then(|| self.row(id, hit, 0));
            row.map_or_else(Vec::new, |row| row.expect("every group serves the hit"))
        });
        rows.collect()
    }

    /// The length of the hit, without the cost of listing its blocks.
    pub fn hit_length(&self) -> usize {
        self.longest_agreed(self.layout.cached_groups(), self.reach())
    }

    /// The hit of the leading groups, which publish the most: full attention, if there is any.
    pub fn longest_shared(&self) -> usize {
        let groups = self.layout.cached_groups();
        let lead = groups.clone().min_by_key(|(_, group)| !group.is_dense());
        let alike = groups.filter(|&(_, group)| lead.is_some_and(|(_, lead)| lead == group));
        self.longest_agreed(alike, self.num_tokens())
    }

    /// A group's row for a hit, with no blocks before `first_column`, or `None` if one is missing.
    pub fn row(&self, id: GroupId, hit: usize, first_column: usize) -> Option<Vec<BlockId>> {
        let needed = self.layout.group(id).needed_by_hit(hit, self.length);
        let mut row = vec![NULL_BLOCK; needed.start.max(first_column)];
        row.reserve(needed.len());
        for column in row.len()..needed.end {
            let Ok(Holder::Block(block)) = self.holder(id, column, hit) else {
                return None;
            };
            row.push(block);
        }
        Some(row)
    }

    /// The cached blocks of a hit, and the disk's by group and position, from the first position.
    pub fn sources(&self, hit: usize) -> (Vec<BlockId>, Vec<(GroupId, usize)>) {
        let (mut blocks, mut on_disk) = (Vec::new(), Vec::new());
        for (id, group) in self.layout.cached_groups() {
            for column in group.needed_by_hit(hit, self.length) {
                match self.holder(id, column, hit) {
                    Ok(Holder::Block(block)) => blocks.push(block),
                    Ok(Holder::Disk(position)) => on_disk.push((id, position)),
                    Err(_) => unreachable!("every group serves the hit"),
                }
            }
        }
        on_disk.sort_by_key(|&(_, position)| position);
        (blocks, on_disk)
    }

    /// The group and position of each block that the cache lacks, and that could lengthen a `hit`
    /// towards `end`.
    pub fn lacked(&self, hit: usize, end: usize) -> Vec<(GroupId, usize)> {
        let (mut lacked, settings) = (Vec::new(), &self.layout.settings);
        for (id, group) in self.layout.cached_groups() {
            let step = match settings.partial_hash_hits {
                true => settings.hash_block_size,
                false => group.block_size,
            };
            let positions = (floor_to(hit, step) + step..=end).step_by(step);
            let uncached = positions.filter(|&position| self.block_at(id, position).is_none());
            lacked.extend(uncached.map(|position| (id, position)));
        }
        lacked
    }

    fn longest_agreed(
        &self,
        groups: impl Iterator<Item = (GroupId, &'a Group)> + Clone,
        mut hit: usize,
    ) -> usize {
        let (num_groups, mut num_agreed) = (groups.clone().count(), 0);
        for (id, _) in groups.cycle() {
            let served = self.longest_served(id, hit);
            num_agreed = if served == hit { num_agreed + 1 } else { 1 };
            hit = served;
            if num_agreed == num_groups {
                break;
            }
        }
        hit
    }

    fn longest_served(&self, id: GroupId, limit: usize) -> usize {
        let unit = match self.layout.is_near_capacity(self.length) {
            true => self.layout.common_boundary,
            false => self.layout.alignment,
        };
        let (mut hit, mut checked_from) = (floor_to(limit, unit), usize::MAX);
        loop {
            let needed = self.layout.group(id).needed_by_hit(hit, self.length);
            let mut unchecked = needed.start..needed.end.min(checked_from);
            match unchecked.find_map(|column| self.holder(id, column, hit).err()) {
                Some(cached_to) => (hit, checked_from) = (floor_to(cached_to, unit), needed.start),
                None => return hit,
            }
        }
    }

    /// What holds one column of a hit, or else the position up to which that column is cached.
    fn holder(&self, id: GroupId, column: usize, hit: usize) -> std::result::Result<Holder, usize> {
        let group = self.layout.group(id);
        let (start, end) = (column * group.block_size, (column + 1) * group.block_size);
        // Attention can use the first part of a longer block, but a state must be the very one.
        let known_to = match group.is_state() {
            true => hit,
            false => self.reach(),
        };
        let mut position = end.min(known_to);
        while position > start {
            let is_on_disk = |on_disk: &OnDisk<'_>| on_disk.places.contains(&(id, position));
            let on_disk = || {
                self.on_disk
                    .filter(is_on_disk)
                    .map(|_| Holder::Disk(position))
            };
            match self
                .block_at(id, position)
                .map(Holder::Block)
                .or_else(on_disk)
            {
                Some(holder) if position >= end.min(hit) => return Ok(holder),
                Some(_) => return Err(position),
                None => position = position.saturating_sub(self.layout.alignment),
            }
        }
        Err(start)
    }

    #[inline]
    fn block_at(&self, group: GroupId, position: usize) -> Option<BlockId> {
        let node = *self.nodes.get(self.layout.depth_of(position))?;
        match self.includes_tiers {
            true => self.tree.block(Key { node, group }),
            false => self.tree.device_block(Key { node, group }),
        }
    }
}
