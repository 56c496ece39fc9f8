//! Finding cached prefixes. Nothing here changes the cache.

use super::Cache;
use crate::tree::{Key, NodeId, ROOT};
use crate::{BlockId, Chain, Result};

/// The longest cached prefix that every group can serve.
#[derive(Debug, PartialEq, Eq)]
pub struct Hit {
    /// The prefix's length.
    pub num_tokens: usize,
    /// Each group's blocks for it.
    pub blocks: Vec<Vec<BlockId>>,
    pub(super) tip: NodeId,
}

/// Where a request's hit last ended. It keeps nothing in the cache, so it may simply be dropped.
#[derive(Debug, Default)]
pub struct Bookmark {
    num_tokens: usize,
    tip: NodeId,
}

impl Cache {
    /// Finds the longest cached prefix of at most `max_tokens` tokens. Changes nothing.
    pub fn lookup(&self, chain: &(impl Chain + ?Sized), max_tokens: usize) -> Result<Hit> {
        let Self { layout, pool, .. } = self;
        let mut path = vec![ROOT];
        for depth in 0..chain.num_hashes().min(max_tokens / layout.hash_size) {
            match pool.tree.child(path[depth], &chain.hash_at(depth)?) {
                Some(node) => path.push(node),
                None => break,
            }
        }
        let block_at = |group: u16, index: usize| {
            let end = (index + 1) * layout.groups[group as usize].block_size;
            let node = path[end / layout.hash_size];
            pool.tree.block(Key { node, group })
        };

        let mut num_tokens = (path.len() - 1) * layout.hash_size;
        for (id, group) in layout.numbered_groups() {
            let served = group.longest_hit(num_tokens, |index| block_at(id, index).is_some());
            num_tokens = layout.align_down(served);
        }
        let blocks = layout.numbered_groups().map(|(id, group)| {
            let indices = 0..group.blocks_for(num_tokens);
            indices.filter_map(|index| block_at(id, index)).collect()
        });
        Ok(Hit {
            num_tokens,
            blocks: blocks.collect(),
            tip: path[num_tokens / layout.hash_size],
        })
    }

    /// The length of a hit, for a request that asks at every step while it waits. Takes constant
    /// time while the hit's end stands still, and so can miss a block lost from its middle.
    pub fn estimate_hit(
        &self,
        chain: &(impl Chain + ?Sized),
        max_tokens: usize,
        last: &mut Bookmark,
    ) -> Result<usize> {
        let (tree, hash_size) = (&self.pool.tree, self.layout.hash_size);
        let depth = last.num_tokens / hash_size;
        let max_depth = chain.num_hashes().min(max_tokens / hash_size);
        let stands_still = depth <= max_depth
            && (depth == 0 || tree.is_live_with(last.tip, &chain.hash_at(depth - 1)?))
            && (depth == max_depth || tree.child(last.tip, &chain.hash_at(depth)?).is_none());
        if !stands_still {
            let hit = self.lookup(chain, max_tokens)?;
            (last.num_tokens, last.tip) = (hit.num_tokens, hit.tip);
        }
        Ok(last.num_tokens)
    }
}
