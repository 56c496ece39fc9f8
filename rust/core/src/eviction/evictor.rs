//! The interface of an eviction policy. It is an enum, so that the hot calls are not virtual.

use std::str::FromStr;

use super::adaptive::Adaptive;
use super::lru::Lru;
use super::messages::{Batch, Context, EndedRequest, FreePlan, Queue, WaitingRequest};
use crate::blocks::Blocks;
use crate::config::Layout;
use crate::error::{Error, Result};
use crate::history::{Class, History, Outcome};
use crate::ids::{BlockId, NodeId, ROOT};
use crate::index::PrefixTree;

/// The choice of an eviction policy. It parses from the values of the option `eviction`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Eviction {
    /// Evict the block that has been free longest.
    Lru,
    /// Evict the block that promises the fewest hits for the time that it would stay.
    Adaptive,
}

impl FromStr for Eviction {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "lru" => Ok(Self::Lru),
            "adaptive" => Ok(Self::Adaptive),
            _ => Err(Error::InvalidArgument(format!(
                "eviction is \"adaptive\" or \"lru\", not {name:?}"
            ))),
        }
    }
}

/// An order over the evictable blocks. It only chooses, and the pool evicts.
pub enum Evictor {
    Lru(Lru),
    Adaptive(Box<Adaptive>),
}

impl Evictor {
    pub fn new(eviction: Eviction, layout: &Layout) -> Self {
        match eviction {
            Eviction::Lru => Self::Lru(Lru::new(layout.total_blocks())),
            Eviction::Adaptive => Self::Adaptive(Box::new(Adaptive::new(layout))),
        }
    }

    // Blocks

    /// Adds a block that has become evictable to the current batch, which is in `queue`.
    #[inline(never)]
    pub fn insert(&mut self, block: BlockId, queue: Queue) {
        match self {
            Self::Lru(lru) => lru.insert(block),
            Self::Adaptive(adaptive) => adaptive.insert(block, queue),
        }
    }

    /// Ends the current batch: the next block to become evictable is unrelated to those before.
    pub fn end_batch(&mut self) {
        if let Self::Adaptive(adaptive) = self {
            adaptive.end_batch();
        }
    }

    /// Removes a block that has been reused or evicted.
    #[inline(never)]
    pub fn remove(&mut self, block: BlockId) {
        match self {
            Self::Lru(lru) => lru.remove(block),
            Self::Adaptive(adaptive) => adaptive.remove(block),
        }
    }

    /// Gives `new` the value and the place of `old`.
    pub fn replace(&mut self, old: BlockId, new: BlockId, is_evictable: bool) {
        match self {
            Self::Lru(lru) if is_evictable => lru.replace(old, new),
            Self::Lru(_) => {}
            Self::Adaptive(adaptive) => adaptive.replace(old, new, is_evictable),
        }
    }

    /// Marks these blocks, which are in use, as an extra checkpoint for tokens of `class`. Each is
    /// worth `worth` times a block of those tokens' attention.
    pub fn on_extra_checkpoint(&mut self, blocks: &[BlockId], class: Class, worth: f32) {
        if let Self::Adaptive(adaptive) = self {
            adaptive.on_extra_checkpoint(blocks, class, worth);
        }
    }

    /// Unmarks a block of an extra checkpoint, since it was hit or unpublished.
    pub fn forget_extra(&mut self, block: BlockId) {
        if let Self::Adaptive(adaptive) = self {
            adaptive.forget_extra(block);
        }
    }

    /// Makes an evictable block the next victim.
    pub fn demote(&mut self, block: BlockId) {
        match self {
            Self::Lru(lru) => lru.demote(block),
            Self::Adaptive(adaptive) => adaptive.demote(block),
        }
    }

    /// Notes that an evictable block could be read back from the disk. LRU makes nothing of that.
    pub fn set_on_disk(&mut self, block: BlockId) {
        if let Self::Adaptive(adaptive) = self {
            adaptive.set_on_disk(block);
        }
    }

    /// Updates what depended on a node that has lost a block or a reference, and may be gone.
    #[inline]
    pub fn on_node_released(&mut self, node: NodeId, context: &Context<'_>) {
        if let Self::Adaptive(adaptive) = self
            && node != ROOT
        {
            adaptive.on_node_released(node, context);
        }
    }

    /// Sorts blocks that have lost their last pin into batches, of which there is at least one.
    pub fn on_unpin(&mut self, blocks: Vec<BlockId>) -> Vec<Batch> {
        let queue = Queue::FreedMidRequest;
        match self {
            Self::Lru(_) => vec![Batch { queue, blocks }],
            Self::Adaptive(adaptive) => adaptive.on_unpin(blocks),
        }
    }

    /// The block to evict next. At least one must be evictable.
    pub fn choose_victim(&mut self, context: &mut Context<'_>) -> BlockId {
        let victim = match self {
            Self::Lru(lru) => lru.victim(),
            Self::Adaptive(adaptive) => adaptive.choose_victim(context),
        };
        victim.expect("a block is evictable")
    }

    /// Every evictable block, from the least valued.
    pub fn order(&self) -> Vec<BlockId> {
        match self {
            Self::Lru(lru) => lru.order(),
            Self::Adaptive(adaptive) => adaptive.order(),
        }
    }

    // Requests

    /// Whether the policy takes notice of waiting requests, priorities and hints.
    pub fn heeds_requests(&self) -> bool {
        matches!(self, Self::Adaptive(_))
    }

    pub fn on_enqueue(&mut self, name: &str, request: WaitingRequest, context: &mut Context<'_>) {
        if let Self::Adaptive(adaptive) = self {
            adaptive.on_enqueue(name, request, context);
        }
    }

    #[inline]
    pub fn on_dequeue(&mut self, name: &str, context: &mut Context<'_>) {
        if let Self::Adaptive(adaptive) = self {
            adaptive.on_dequeue(name, context);
        }
    }

    /// Advances the policy by one tick. Call it once the history has recorded a request's start.
    pub fn on_start(
        &mut self,
        history: &mut History,
        outcome: Option<Outcome>,
        context: &Context<'_>,
    ) {
        if let Self::Adaptive(adaptive) = self {
            adaptive.on_start(history, outcome, context);
        }
    }

    /// Plans how to free an ended request's blocks. With no plan, each row is freed from its tail.
    pub fn on_free(
        &mut self,
        request: &EndedRequest<'_>,
        context: &mut Context<'_>,
    ) -> Option<FreePlan> {
        match self {
            Self::Lru(_) => None,
            Self::Adaptive(adaptive) => Some(adaptive.on_free(request, context)),
        }
    }

    /// The chance that tokens of a class will be reused, if their client gives no hint.
    pub fn chance_of_reuse(&self, class: Class) -> f32 {
        match self {
            Self::Lru(_) => 1.0,
            Self::Adaptive(adaptive) => adaptive.chance_of_reuse(class),
        }
    }

    /// The chance that an ended request's tokens will be reused, from each of some positions on. It
    /// is `None` for tokens that the client has released. To LRU, all are sure to be reused.
    pub fn chances_of_reuse(
        &self,
        request: &EndedRequest<'_>,
        tree: &PrefixTree,
    ) -> Vec<(usize, Option<f32>)> {
        match self {
            Self::Lru(_) => vec![(0, Some(1.0))],
            Self::Adaptive(adaptive) => adaptive.chances_of_reuse(request, tree),
        }
    }

    /// Protects the hits of waiting requests that new blocks along `path` have lengthened.
    pub fn on_longer_prefix(&mut self, path: &[NodeId], context: &mut Context<'_>) {
        if let Self::Adaptive(adaptive) = self {
            adaptive.update_waiters(path, context);
        }
    }

    /// Ends the TTL pins that are due by the engine's time.
    pub fn on_time(&mut self, now: u64, context: &mut Context<'_>) {
        if let Self::Adaptive(adaptive) = self {
            adaptive.on_time(now, context);
        }
    }

    /// Drops the policy's references to nodes, before every block is evicted.
    pub fn on_reset(&mut self, context: &mut Context<'_>) {
        if let Self::Adaptive(adaptive) = self {
            adaptive.on_reset(context);
        }
    }

    // Integrity

    /// The nodes that the policy holds a reference to.
    pub fn node_refs(&self) -> Vec<NodeId> {
        match self {
            Self::Lru(_) => Vec::new(),
            Self::Adaptive(adaptive) => adaptive.node_refs(),
        }
    }

    pub fn check_integrity(&self, blocks: &Blocks, tree: &PrefixTree) -> Result<()> {
        match self {
            Self::Lru(_) => Ok(()),
            Self::Adaptive(adaptive) => adaptive.check_integrity(blocks, tree),
        }
    }
}
