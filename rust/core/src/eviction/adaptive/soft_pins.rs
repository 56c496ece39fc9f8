//! Soft pins, which protect prefixes that are wanted again: by a waiting request, or by a TTL hint.
//!
//! A soft pin holds a reference to the node where its prefix ends, and so depends on every block of
//! that prefix. Unlike a connector's pin it holds no block, and it is dropped when nothing else is
//! left to evict.

use std::collections::BTreeMap;
use std::mem;

use hashbrown::HashMap;

use super::claims::{Claims, Owner};
use crate::eviction::messages::WaitingRequest;
use crate::ids::{NodeId, ROOT};

/// A waiting request's place in the scheduler's queue. The lowest starts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey {
    priority: i16,
    /// The scheduler resumes preempted requests before it starts new ones.
    is_new: bool,
    arrival: u64,
}

pub struct Waiter {
    pub request: WaitingRequest,
    /// The end of its hit. It is `None` until the request has been looked up.
    pub hit: Option<HitEnd>,
}

#[derive(Default, Clone, Copy)]
pub struct HitEnd {
    pub node: NodeId,
    /// The number of hashes that lead to the node.
    pub depth: usize,
}

#[derive(Default)]
pub struct SoftPins {
    pub waiters: BTreeMap<QueueKey, Waiter>,
    queue_keys: HashMap<String, QueueKey>,
    num_arrivals: u64,
    /// The number of blocks under each TTL pin, by its deadline and node.
    ttl_pins: BTreeMap<(u64, NodeId), usize>,
    claims: HashMap<NodeId, Claims>,
    num_ttl_blocks: usize,
}

impl SoftPins {
    pub fn add_waiter(&mut self, name: &str, request: WaitingRequest) {
        self.num_arrivals += 1;
        let key = QueueKey {
            priority: request.priority,
            is_new: !request.is_preempted,
            arrival: self.num_arrivals,
        };
        self.queue_keys.insert(name.to_owned(), key);
        self.waiters.insert(key, Waiter { request, hit: None });
    }

    /// Removes a waiter, and returns the node whose reference the caller must drop.
    #[inline]
    pub fn remove_waiter(&mut self, name: &str) -> Option<NodeId> {
        let waiter = self.waiters.remove(&self.queue_keys.remove(name)?)?;
        Some(waiter.hit?.node)
    }

    pub fn has_ttl_pin(&self, node: NodeId) -> bool {
        self.claims.contains_key(&node)
    }

    /// Adds a claim to a node's TTL pin. If the pin is new, the caller gives it a reference.
    pub fn claim(&mut self, node: NodeId, owner: Owner, deadline: u64, num_blocks: usize) {
        let (mut claims, _) = self.remove_ttl_pin(node).unwrap_or_default();
        claims.add(owner, deadline);
        self.insert_ttl_pin(node, claims, num_blocks);
    }

    /// Ends some owners' claims on a node, and returns the latest of their deadlines. If that ends
    /// the pin, the caller must drop its reference.
    pub fn end_claims(&mut self, node: NodeId, is_ended: impl Fn(&Owner) -> bool) -> Option<u64> {
        let (mut claims, num_blocks) = self.remove_ttl_pin(node)?;
        let latest = claims.remove(is_ended);
        self.insert_ttl_pin(node, claims, num_blocks);
        latest
    }

    /// Removes a node's TTL pin, and returns its claims and its number of blocks. The caller must
    /// drop its reference.
    pub fn remove_ttl_pin(&mut self, node: NodeId) -> Option<(Claims, usize)> {
        let claims = self.claims.remove(&node)?;
        let num_blocks = self.ttl_pins.remove(&(claims.deadline()?, node))?;
        self.num_ttl_blocks -= num_blocks;
        Some((claims, num_blocks))
    }

    fn insert_ttl_pin(&mut self, node: NodeId, claims: Claims, num_blocks: usize) {
        if let Some(deadline) = claims.deadline() {
            self.ttl_pins.insert((deadline, node), num_blocks);
            self.claims.insert(node, claims);
            self.num_ttl_blocks += num_blocks;
        }
    }

    /// The deadline and the node of the TTL pin that ends soonest.
    pub fn first_ttl_pin(&self) -> Option<(u64, NodeId)> {
        self.ttl_pins.keys().next().copied()
    }

    /// The number of blocks under TTL pins. A block under two counts twice.
    pub fn num_ttl_blocks(&self) -> usize {
        self.num_ttl_blocks
    }

    /// Drops the weakest soft pin, and returns the node whose reference the caller must drop.
    ///
    /// A hint is only a forecast, so TTL pins go first, and then the requests that will wait
    /// longest.
    pub fn drop_weakest(&mut self) -> Option<NodeId> {
        if let Some((_, node)) = self.first_ttl_pin() {
            self.remove_ttl_pin(node);
            return Some(node);
        }
        let mut hits = self.waiters.values_mut().filter_map(|it| it.hit.as_mut());
        Some(mem::take(hits.rfind(|it| it.node != ROOT)?).node)
    }

    /// The nodes that the soft pins hold a reference to.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        let waited_for = self.waiters.values().filter_map(|it| Some(it.hit?.node));
        waited_for.chain(self.claims.keys().copied())
    }
}
