//! What the cache tells an eviction policy, and what the policy answers.

use crate::blocks::Blocks;
use crate::chain::BlockHash;
use crate::history::{Class, Segment};
use crate::ids::{BlockId, NodeId};
use crate::index::PrefixTree;
use crate::requests::Table;

/// The parts of the pool that a policy may read. It may also hold references to the tree's nodes.
pub struct Context<'a> {
    pub blocks: &'a Blocks,
    pub tree: &'a mut PrefixTree,
}

/// What a client says of its request's blocks. It takes effect when they are freed.
#[derive(Debug, Default, Clone, Copy)]
pub struct Hint {
    /// The request's priority. As in vLLM, a lower number is more important.
    pub priority: i16,
    /// The time until which to protect the prefix, on the clock that
    /// [`Cache::expire_ttl_pins`](crate::Cache::expire_ttl_pins) is given.
    pub ttl_deadline: Option<u64>,
    /// Whether what follows the prefix will not be needed again, whatever the same conversation
    /// has hinted before.
    pub releases: bool,
    /// The prefix's length. By default a TTL is for the whole prompt, and a release is for all
    /// that other prompts have not shared.
    pub num_tokens: Option<usize>,
}

/// A request that has joined the scheduler's queue.
pub struct WaitingRequest {
    pub hashes: Vec<BlockHash>,
    pub length: usize,
    pub priority: i16,
    pub is_preempted: bool,
}

/// A request whose blocks are about to be freed.
pub struct EndedRequest<'a> {
    pub table: &'a Table,
    /// The nodes of its published prefixes, from the shortest.
    pub path: &'a [NodeId],
    /// Its tokens, as the history classified them at its start.
    pub segments: &'a [Segment],
    pub hint: Hint,
    pub session: Option<i64>,
    /// Whether recent conversations have repeated their answers in their next prompts.
    pub are_answers_reused: bool,
    /// The share of recent turns that went back to the start of their task.
    pub rewind_rate: f32,
    /// Whether the pool has ever been too small for all that has been requested.
    pub has_pool_overflowed: bool,
    /// Whether a connector has pinned a block, which then outlives the request.
    pub is_pinned: &'a dyn Fn(BlockId) -> bool,
}

/// The eviction queue that a block joins as it becomes evictable. LRU has one queue for all.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Queue {
    /// Blocks that are not expected to be hit. They are evicted before all others.
    EvictFirst,
    /// Blocks that are scored by their class, and by a level that their priority sets.
    Scored {
        class: Class,
        level: i8,
        reserve: Option<Reserve>,
        /// Whether the disk has said that it has them, so that to evict them costs only a read.
        is_on_disk: bool,
    },
    /// The blocks of extra checkpoints. They score as their class does, halved a number of times.
    ExtraCheckpoint {
        class: Class,
        num_halvings: u8,
        is_on_disk: bool,
    },
    /// Blocks that were freed with no plan, mostly because a running request has outgrown them.
    /// That request moves them to another queue when it ends.
    FreedMidRequest,
}

/// A kind of block that new prompts do not displace merely by being newer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reserve {
    /// Prefixes that have been repeated many times.
    Hot,
    /// Prefixes that have been repeated a few times.
    Warm,
    /// Prefixes that were repeated before the pool first filled, when nothing had yet gone cold.
    Early,
    /// Extra checkpoints, which would otherwise never survive in a full pool.
    Checkpoints,
}

impl Queue {
    pub fn is_on_disk(self) -> bool {
        matches!(
            self,
            Self::Scored {
                is_on_disk: true,
                ..
            } | Self::ExtraCheckpoint {
                is_on_disk: true,
                ..
            }
        )
    }

    pub fn level(self) -> Option<i8> {
        match self {
            Self::Scored { level, .. } => Some(level),
            _ => None,
        }
    }

    pub fn reserve(self) -> Option<Reserve> {
        match self {
            Self::Scored { reserve, .. } => reserve,
            Self::ExtraCheckpoint { .. } => Some(Reserve::Checkpoints),
            Self::EvictFirst | Self::FreedMidRequest => None,
        }
    }
}

/// Blocks that become evictable together. They will be evicted in this order.
pub struct Batch {
    pub queue: Queue,
    pub blocks: Vec<BlockId>,
}

/// How to drop the references that an ended request's rows hold.
pub struct FreePlan {
    /// Evictable blocks to take a reference to first, so that the batches can place them again.
    pub adopted: Vec<BlockId>,
    pub batches: Vec<Batch>,
}
