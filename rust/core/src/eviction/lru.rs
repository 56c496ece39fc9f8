//! Least recently used (LRU) eviction, in stock vLLM's order.
//!
//! A request frees its blocks from last to first, so the tail of a prefix goes before its head.

use crate::block_list::{BlockList, Links};
use crate::ids::BlockId;

pub struct Lru {
    links: Links,
    queue: BlockList,
}

impl Lru {
    pub fn new(num_blocks: usize) -> Self {
        Self {
            links: Links::new(num_blocks),
            queue: BlockList::EMPTY,
        }
    }

    pub fn insert(&mut self, block: BlockId) {
        self.links.push(&mut self.queue, block);
    }

    pub fn remove(&mut self, block: BlockId) {
        self.links.remove(&mut self.queue, block);
    }

    pub fn replace(&mut self, old: BlockId, new: BlockId) {
        self.links.replace(&mut self.queue, old, new);
    }

    pub fn demote(&mut self, block: BlockId) {
        self.remove(block);
        self.links.push_oldest(&mut self.queue, block);
    }

    pub fn victim(&self) -> Option<BlockId> {
        self.queue.oldest()
    }

    pub fn order(&self) -> Vec<BlockId> {
        self.links.iter(self.queue).collect()
    }
}
