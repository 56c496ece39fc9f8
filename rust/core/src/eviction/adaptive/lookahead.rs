//! Queue lookahead: a soft pin protects the hit of each request that will start soon.

use std::mem;

use super::policy::Adaptive;
use super::soft_pins::HitEnd;
use crate::chain::BlockHash;
use crate::eviction::messages::{Context, WaitingRequest};
use crate::ids::{NodeId, ROOT};
use crate::index::{Path, PrefixTree};

/// The number of requests at the head of the queue whose hits are protected.
const NUM_PROTECTED: usize = 128;

impl Adaptive {
    pub fn on_enqueue(&mut self, name: &str, request: WaitingRequest, context: &mut Context<'_>) {
        if !self.keeps_lru_order {
            self.soft_pins.add_waiter(name, request);
            self.update_waiters(&[], context);
        }
    }

    #[inline]
    pub fn on_dequeue(&mut self, name: &str, context: &mut Context<'_>) {
        if let Some(node) = self.soft_pins.remove_waiter(name) {
            self.move_node_ref(node, ROOT, context);
        }
    }

    /// Looks up the requests that have come near the head of the queue, and those whose hits the
    /// nodes of `path` may have lengthened.
    pub fn update_waiters(&mut self, path: &[NodeId], context: &mut Context<'_>) {
        let mut waiters = mem::take(&mut self.soft_pins.waiters);
        for waiter in waiters.values_mut().take(NUM_PROTECTED) {
            let WaitingRequest { hashes, length, .. } = &waiter.request;
            let may_have_grown = |hit: HitEnd| {
                let next = path.get(hit.depth).map(|&node| context.tree.hash(node));
                next.is_some() && next == hashes.get(hit.depth)
            };
            if waiter.hit.is_none_or(may_have_grown) {
                let hit = self.find_hit(context.tree, hashes, length.saturating_sub(1), *length);
                let old = waiter.hit.replace(hit).unwrap_or_default();
                self.move_node_ref(old.node, hit.node, context);
            }
        }
        self.soft_pins.waiters = waiters;
    }

    /// The end of the hit that a request of `length` tokens has in its first `max_tokens`.
    pub(super) fn find_hit(
        &self,
        tree: &PrefixTree,
        hashes: &[BlockHash],
        max_tokens: usize,
        length: usize,
    ) -> HitEnd {
        let path = Path::find(&self.layout, tree, hashes, max_tokens, length);
        let path = path.expect("reading a slice of hashes cannot fail");
        let hit = path.hit_length();
        HitEnd {
            node: path.node_at(hit),
            depth: self.layout.depth_of(hit),
        }
    }
}
