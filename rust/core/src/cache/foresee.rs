//! What the engine knows of the future: which requests wait, and what clients hint. Only adaptive
//! eviction heeds it.

use std::mem;

use super::Cache;
use crate::claims::Waiter;
use crate::tree::{NodeId, ROOT};
use crate::{Chain, Result};

/// How many requests at the head of the queue have their hits spared.
const NUM_SPARED: usize = 128;

/// What a client says of its request's blocks. It takes effect when the request is released.
#[derive(Debug, Default, Clone, Copy)]
pub struct Hint {
    /// A lower number is kept longer.
    pub priority: i16,
    /// Keep the prefix until [`Cache::expire`] is called with this time or a later one.
    pub keep_until: Option<u64>,
    /// What follows the prefix will not be needed again, whatever was hinted before.
    pub releases: bool,
    /// The prefix's length. Without it a keep is for the whole prompt, and a release for all that
    /// other prompts have not shared.
    pub num_tokens: Option<usize>,
}

impl Cache {
    /// Spares what a request of `length` tokens would hit, until it is allocated or
    /// [dismissed](Cache::dismiss). Call it before the free of a request that is preempted.
    ///
    /// Those are taken to resume before new ones, and a lower `priority` to come before either.
    pub fn expect(
        &mut self,
        request: &str,
        chain: &(impl Chain + ?Sized),
        length: usize,
        priority: i16,
    ) -> Result<()> {
        if !self.pool.policy.is_adaptive() || chain.num_hashes() == 0 {
            return Ok(());
        }
        let hashes = (0..chain.num_hashes()).map(|it| chain.hash_at(it));
        let hashes = hashes.collect::<Result<_>>()?;
        let stretches = self.tables.find(request).ok().map(|place| {
            self.tables[place].is_preempted = true;
            self.tables[place].stretches.clone()
        });
        let turn = (priority, stretches.is_none());
        let waiter = Waiter {
            hashes,
            stretches,
            length,
            claim: None,
        };
        self.dismiss(request);
        self.pool.claims.add_waiter(request, turn, waiter);
        self.renew_claims(&[]);
        Ok(())
    }

    /// A request waits no longer, if it did.
    pub fn dismiss(&mut self, request: &str) {
        if let Some(node) = self.pool.claims.remove_waiter(request) {
            self.pool.move_pin(node, ROOT);
        }
    }

    /// Replaces a running request's hint.
    pub fn hint(&mut self, request: &str, hint: Hint) -> Result<()> {
        let place = self.tables.require(request)?;
        self.tables[place].hint = hint;
        Ok(())
    }

    /// Ends the keeps that are due by `now`, on the caller's clock.
    pub fn expire(&mut self, now: u64) {
        while let Some((_, node)) = self.pool.claims.first_keep().filter(|it| it.0 <= now) {
            self.end_keep(node);
        }
    }

    /// Looks up the requests that have come near the head of the queue, and those whose hits the
    /// nodes of `path` may have lengthened.
    pub(super) fn renew_claims(&mut self, path: &[NodeId]) {
        let mut waiting = mem::take(&mut self.pool.claims.waiting);
        for waiter in waiting.values_mut().take(NUM_SPARED) {
            let is_continued = |depth: usize| {
                let next = path.get(depth).map(|&node| self.pool.tree.hash(node));
                next.is_some() && next == waiter.hashes.get(depth)
            };
            if waiter.claim.is_none_or(|(_, depth)| is_continued(depth)) {
                let length = waiter.length;
                let (node, hit) = self.end_of_hit(&waiter.hashes, length.saturating_sub(1), length);
                let old = waiter
                    .claim
                    .replace((node, hit / self.layout.settings.hash_size));
                self.pool.move_pin(old.map_or(ROOT, |it| it.0), node);
            }
        }
        self.pool.claims.waiting = waiting;
    }

    /// Ends the keeps on these nodes, and returns the latest of their deadlines.
    pub(super) fn end_keeps(&mut self, nodes: &[NodeId]) -> Option<u64> {
        nodes.iter().filter_map(|&node| self.end_keep(node)).max()
    }

    /// Keeps the longest hit along `path`. It stands for the keeps from `first_own` on, which are
    /// those of its conversation's earlier turns.
    pub(super) fn keep(&mut self, path: &[NodeId], first_own: usize, deadline: u64) {
        let hashes: Vec<_> = path.iter().map(|&it| *self.pool.tree.hash(it)).collect();
        let limit = hashes.len() * self.layout.settings.hash_size;
        let (node, hit) = self.end_of_hit(&hashes, limit, limit + 1);
        let groups = self.layout.cached_groups();
        let num_blocks: usize = groups
            .map(|(_, it)| it.needed_by_hit(hit, hit + 1).len())
            .sum();
        let most_kept = (self.layout.num_blocks - self.pool.num_withheld()) / 2;
        if node == ROOT || num_blocks > most_kept {
            return;
        }
        let depth = hit / self.layout.settings.hash_size;
        let earlier = self.end_keeps(&path[first_own.min(depth - 1)..depth]);
        self.pool.move_pin(ROOT, node);
        (self.pool.claims).add_keep(node, deadline.max(earlier.unwrap_or(0)), num_blocks);
        while self.pool.claims.num_kept() > most_kept
            && let Some((_, soonest)) = self.pool.claims.first_keep()
        {
            self.end_keep(soonest);
        }
    }

    fn end_keep(&mut self, node: NodeId) -> Option<u64> {
        let deadline = self.pool.claims.remove_keep(node)?;
        self.pool.move_pin(node, ROOT);
        Some(deadline)
    }
}
