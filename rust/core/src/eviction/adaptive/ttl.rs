//! TTL pins: soft pins that a client's hint puts on a prefix until a deadline.
//!
//! They cover half the pool at most, so that one client cannot take the cache from the others.

use super::policy::Adaptive;
use crate::eviction::messages::Context;
use crate::ids::{NodeId, ROOT};

impl Adaptive {
    /// Ends the TTL pins that are due.
    pub fn on_time(&mut self, now: u64, context: &mut Context<'_>) {
        while let Some((_, node)) = self.soft_pins.first_ttl_pin().filter(|it| it.0 <= now) {
            self.end_ttl_pins(&[node], context);
        }
    }

    /// Pins the longest hit along `path`. The pin replaces those from the depth `first_own` on,
    /// which belong to the earlier turns of the same conversation.
    pub(super) fn add_ttl_pin(
        &mut self,
        path: &[NodeId],
        first_own: usize,
        deadline: u64,
        context: &mut Context<'_>,
    ) {
        let hash_block_size = self.layout.settings.hash_block_size;
        let hashes: Vec<_> = path.iter().map(|&it| *context.tree.hash(it)).collect();
        let limit = hashes.len() * hash_block_size;
        let end = self.find_hit(context.tree, &hashes, limit, limit + 1);
        let hit = end.depth * hash_block_size;
        let needed = (self.layout.cached_groups()).map(|(_, it)| it.needed_by_hit(hit, hit + 1));
        let num_blocks: usize = needed.map(|columns| columns.len()).sum();
        let max_blocks = (self.layout.num_blocks_with_host() - context.blocks.usage().unmapped) / 2;
        if end.node == ROOT || num_blocks > max_blocks {
            return;
        }

        let earlier = self.end_ttl_pins(&path[first_own.min(end.depth - 1)..end.depth], context);
        self.move_node_ref(ROOT, end.node, context);
        (self.soft_pins).add_ttl_pin(end.node, deadline.max(earlier.unwrap_or(0)), num_blocks);
        while self.soft_pins.num_ttl_blocks() > max_blocks
            && let Some((_, soonest)) = self.soft_pins.first_ttl_pin()
        {
            self.end_ttl_pins(&[soonest], context);
        }
    }

    /// Ends the TTL pins on these nodes, and returns the latest of their deadlines.
    pub(super) fn end_ttl_pins(
        &mut self,
        nodes: &[NodeId],
        context: &mut Context<'_>,
    ) -> Option<u64> {
        let deadlines = nodes.iter().filter_map(|&node| {
            let deadline = self.soft_pins.remove_ttl_pin(node)?;
            self.move_node_ref(node, ROOT, context);
            Some(deadline)
        });
        deadlines.max()
    }
}
