//! Finding cached prefixes. Nothing here changes the cache.

use super::Cache;
use crate::step::floor_to;
use crate::tree::{Key, NodeId, ROOT};
use crate::{BlockHash, BlockId, Chain, Group, NULL_BLOCK, Result};

/// The longest cached prefix that every group can serve.
#[derive(Debug, PartialEq, Eq)]
pub struct Hit {
    /// The prefix's length.
    pub num_tokens: usize,
    /// Each group's row for it. A group that is not cached has none.
    pub blocks: Vec<Vec<BlockId>>,
    /// Where a longer prefix ends that another request has shared, but that some group has not
    /// kept. Otherwise 0. Publishing it lets the next sibling start there.
    pub junction: usize,
}

/// Where a request's hit last ended. It keeps nothing in the cache, so it may simply be dropped.
#[derive(Debug, Default)]
pub struct Bookmark {
    num_tokens: usize,
    tip: NodeId,
}

impl Cache {
    /// Finds the longest cached prefix of at most `max_tokens` tokens, for a request of `length`.
    pub fn lookup(
        &self,
        chain: &(impl Chain + ?Sized),
        max_tokens: usize,
        length: usize,
    ) -> Result<Hit> {
        let path = Path::find(self, chain, max_tokens, length)?;
        let shared = path.longest_shared();
        let num_tokens = path.longest_hit(self.layout.cached_groups(), shared);
        let rows = self.layout.numbered_groups().map(|(id, group)| {
            let row = group.is_cached.then(|| path.row(id, num_tokens, 0));
            row.map_or_else(Vec::new, |row| row.expect("every group serves the hit"))
        });
        Ok(Hit {
            num_tokens,
            blocks: rows.collect(),
            junction: if shared > num_tokens { shared } else { 0 },
        })
    }

    /// The node and the length of the hit that [`Cache::lookup`] would find.
    pub(super) fn end_of_hit(
        &self,
        hashes: &[BlockHash],
        max_tokens: usize,
        length: usize,
    ) -> (NodeId, usize) {
        let path = Path::find(self, hashes, max_tokens, length).expect("these are hashes");
        let hit = path.longest_hit(self.layout.cached_groups(), path.num_tokens());
        (path.node_at(hit), hit)
    }

    /// An upper bound on a hit that changes when the hit can have, for a request that asks at
    /// every step while it waits. Takes constant time while the bound's end stands still, and so
    /// can miss a block lost from its middle.
    pub fn estimate_hit(
        &self,
        chain: &(impl Chain + ?Sized),
        max_tokens: usize,
        last: &mut Bookmark,
    ) -> Result<usize> {
        let (tree, hash_size) = (&self.pool.tree, self.layout.settings.hash_size);
        let depth = last.num_tokens / hash_size;
        let max_depth = chain.num_hashes().min(max_tokens / hash_size);
        let stands_still = depth <= max_depth
            && (depth == 0 || tree.is_live_with(last.tip, &chain.hash_at(depth - 1)?))
            && (depth == max_depth || tree.child(last.tip, &chain.hash_at(depth)?).is_none());
        if !stands_still {
            let path = Path::find(self, chain, max_tokens, max_tokens.saturating_add(1))?;
            last.num_tokens = path.longest_shared();
            last.tip = path.node_at(last.num_tokens);
        }
        Ok(last.num_tokens)
    }
}

/// The nodes of a request's prefixes, as far as the tree has them.
pub(super) struct Path<'a> {
    cache: &'a Cache,
    nodes: Vec<NodeId>,
    /// The request's length.
    length: usize,
}

impl<'a> Path<'a> {
    pub fn find(
        cache: &'a Cache,
        chain: &(impl Chain + ?Sized),
        max_tokens: usize,
        length: usize,
    ) -> Result<Self> {
        let max_depth = max_tokens / cache.layout.settings.hash_size;
        let mut nodes = vec![ROOT];
        for depth in 0..chain.num_hashes().min(max_depth) {
            match cache.pool.tree.child(nodes[depth], &chain.hash_at(depth)?) {
                Some(node) => nodes.push(node),
                None => break,
            }
        }
        Ok(Self {
            cache,
            nodes,
            length,
        })
    }

    pub fn num_tokens(&self) -> usize {
        (self.nodes.len() - 1) * self.cache.layout.settings.hash_size
    }

    pub fn node_at(&self, position: usize) -> NodeId {
        self.nodes[position / self.cache.layout.settings.hash_size]
    }

    /// A group's row for a hit, with no blocks before `first_column`, or `None` if it lacks one.
    pub fn row(&self, id: u16, hit: usize, first_column: usize) -> Option<Vec<BlockId>> {
        let needed = self.group(id).needed_by_hit(hit, self.length);
        let mut row = vec![NULL_BLOCK; needed.start.max(first_column)];
        row.reserve(needed.len());
        for column in row.len()..needed.end {
            row.push(self.block(id, column, hit).ok()?);
        }
        Some(row)
    }

    /// The hit of the groups that keep the most: full attention, if there is any.
    pub fn longest_shared(&self) -> usize {
        let groups = self.cache.layout.cached_groups();
        let lead = groups.clone().min_by_key(|(_, group)| !group.is_dense());
        let alike = groups.filter(|&(_, group)| lead.is_some_and(|(_, lead)| lead == group));
        self.longest_hit(alike, self.num_tokens())
    }

    /// A shorter hit can need other blocks of a window or a state, so groups are asked until all
    /// agree.
    fn longest_hit(
        &self,
        groups: impl Iterator<Item = (u16, &'a Group)> + Clone,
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

    fn longest_served(&self, id: u16, limit: usize) -> usize {
        let layout = &self.cache.layout;
        let unit = match layout.is_cramped(self.length) {
            true => layout.common_boundary,
            false => layout.alignment,
        };
        let (mut hit, mut checked_from) = (floor_to(limit, unit), usize::MAX);
        loop {
            let needed = self.group(id).needed_by_hit(hit, self.length);
            let mut unchecked = needed.start..needed.end.min(checked_from);
            match unchecked.find_map(|column| self.block(id, column, hit).err()) {
                Some(cached_to) => (hit, checked_from) = (floor_to(cached_to, unit), needed.start),
                None => return hit,
            }
        }
    }

    /// The block for one column of a hit, or else the position that the column can serve.
    fn block(&self, id: u16, column: usize, hit: usize) -> std::result::Result<BlockId, usize> {
        let Cache { layout, pool, .. } = self.cache;
        let group = self.group(id);
        let (start, end) = (column * group.block_size, (column + 1) * group.block_size);
        // Attention can use the first part of a block. A state must be the very one.
        let known_to = if group.is_state() {
            hit
        } else {
            self.num_tokens()
        };
        let mut position = end.min(known_to);
        while position > start {
            let node = self.node_at(position);
            match pool.tree.block(Key { node, group: id }) {
                Some(block) if position >= end.min(hit) => return Ok(block),
                Some(_) => return Err(position),
                None => position = position.saturating_sub(layout.alignment),
            }
        }
        Err(start)
    }

    fn group(&self, id: u16) -> &'a Group {
        &self.cache.layout.groups[id as usize]
    }
}
