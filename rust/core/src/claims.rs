//! Prefixes that are wanted again: by requests that wait, and by hints to keep them.
//!
//! A claim pins the node where its hit ends, which guards every block of the hit. It holds no
//! block, and gives way when nothing else is left to evict.

use std::collections::BTreeMap;
use std::mem;

use hashbrown::HashMap;

use crate::BlockHash;
use crate::history::Stretch;
use crate::tree::{NodeId, ROOT};

/// A waiting request's priority, and whether it is new. The lowest is admitted first.
pub type Turn = (i16, bool);

pub struct Waiter {
    pub hashes: Vec<BlockHash>,
    pub length: usize,
    /// The end of its hit, and how many hashes lead there. `None` until it is looked up.
    pub claim: Option<(NodeId, usize)>,
    /// What the history made of it, if it has run before.
    pub stretches: Option<Vec<Stretch>>,
}

#[derive(Default)]
pub struct Claims {
    /// By turn, and then by arrival.
    pub waiting: BTreeMap<(Turn, u64), Waiter>,
    turns: HashMap<String, (Turn, u64)>,
    num_arrived: u64,
    /// How many blocks each keep covers, by its deadline.
    keeps: BTreeMap<(u64, NodeId), usize>,
    deadlines: HashMap<NodeId, u64>,
    num_kept: usize,
}

impl Claims {
    pub fn add_waiter(&mut self, name: &str, turn: Turn, waiter: Waiter) {
        self.num_arrived += 1;
        self.turns.insert(name.to_owned(), (turn, self.num_arrived));
        self.waiting.insert((turn, self.num_arrived), waiter);
    }

    pub fn take_stretches(&mut self, name: &str) -> Option<Vec<Stretch>> {
        self.waiting
            .get_mut(self.turns.get(name)?)?
            .stretches
            .take()
    }

    /// Returns the node to unpin.
    pub fn remove_waiter(&mut self, name: &str) -> Option<NodeId> {
        Some(self.waiting.remove(&self.turns.remove(name)?)?.claim?.0)
    }

    pub fn add_keep(&mut self, node: NodeId, deadline: u64, num_blocks: usize) {
        self.keeps.insert((deadline, node), num_blocks);
        self.deadlines.insert(node, deadline);
        self.num_kept += num_blocks;
    }

    /// Returns its deadline, if there was one. The node is then to be unpinned.
    pub fn remove_keep(&mut self, node: NodeId) -> Option<u64> {
        let deadline = self.deadlines.remove(&node)?;
        self.num_kept -= self.keeps.remove(&(deadline, node))?;
        Some(deadline)
    }

    /// The keep that ends soonest: its deadline and its node.
    pub fn first_keep(&self) -> Option<(u64, NodeId)> {
        self.keeps.keys().next().copied()
    }

    /// The blocks that keeps cover. One that two cover counts twice.
    pub fn num_kept(&self) -> usize {
        self.num_kept
    }

    /// Gives up the weakest claim, and returns the node to unpin. A hint is only a forecast, so
    /// keeps go first, and then the requests that will wait longest.
    pub fn give_way(&mut self) -> Option<NodeId> {
        if let Some((_, node)) = self.first_keep() {
            self.remove_keep(node);
            return Some(node);
        }
        let mut claims = self.waiting.values_mut().filter_map(|it| it.claim.as_mut());
        Some(mem::take(claims.rfind(|it| it.0 != ROOT)?).0)
    }

    pub fn pins(&self) -> impl Iterator<Item = NodeId> {
        let waiting = self.waiting.values().filter_map(|it| Some(it.claim?.0));
        waiting.chain(self.deadlines.keys().copied())
    }
}
