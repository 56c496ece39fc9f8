//! TTL pins: soft pins that a client's hint puts on a prefix until a deadline.
//!
//! They cover half the pool at most, so that one client cannot take the cache from the others.

use super::claims::Turn;
use super::policy::Adaptive;
use crate::eviction::messages::Context;
use crate::ids::{NodeId, ROOT};

impl Adaptive {
    /// Ends the TTL pins that are due.
    pub fn on_time(&mut self, now: u64, context: &mut Context<'_>) {
        while let Some((_, node)) = self.soft_pins.first_ttl_pin().filter(|it| it.0 <= now) {
            self.end_ttl_pin(node, context);
        }
    }

    /// Pins the longest hit along `path`. The pin replaces those of the conversation's earlier
    /// turns, unless they are on a start that other prompts share.
    pub(super) fn add_ttl_pin(
        &mut self,
        path: &[NodeId],
        turn: &Turn<'_>,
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
        let max_blocks = (self.layout.total_blocks() - context.blocks.usage().unmapped) / 2;
        if end.node == ROOT || num_blocks > max_blocks {
            return;
        }

        let replaced = &path[turn.shared_depth.min(end.depth - 1)..end.depth];
        let earlier = self.end_own_claims(replaced, turn, context);
        if !self.soft_pins.has_ttl_pin(end.node) {
            self.move_node_ref(ROOT, end.node, context);
        }
        let (owner, deadline) = (
            turn.as_owner(context.tree),
            deadline.max(earlier.unwrap_or(0)),
        );
        self.soft_pins.claim(end.node, owner, deadline, num_blocks);
        while self.soft_pins.num_ttl_blocks() > max_blocks
            && let Some((_, soonest)) = self.soft_pins.first_ttl_pin()
        {
            self.end_ttl_pin(soonest, context);
        }
    }

    /// Ends a conversation's claims on these nodes, and returns the latest of their deadlines.
    pub(super) fn end_own_claims(
        &mut self,
        nodes: &[NodeId],
        turn: &Turn<'_>,
        context: &mut Context<'_>,
    ) -> Option<u64> {
        let deadlines = nodes.iter().filter_map(|&node| {
            let is_own = |owner: &_| turn.continues(owner, context.tree);
            let deadline = self.soft_pins.end_claims(node, is_own)?;
            if !self.soft_pins.has_ttl_pin(node) {
                self.move_node_ref(node, ROOT, context);
            }
            Some(deadline)
        });
        deadlines.max()
    }

    fn end_ttl_pin(&mut self, node: NodeId, context: &mut Context<'_>) {
        self.soft_pins.remove_ttl_pin(node);
        self.move_node_ref(node, ROOT, context);
    }
}
