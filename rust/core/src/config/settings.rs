//! How the engine names prefixes and runs steps.

/// Where recurrent states and sliding windows are published.
///
/// This is vLLM's `--prefix-cache-retention-interval`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StateRetention {
    /// Wherever a hit can end.
    All,
    /// At the replay boundaries, where a later request is likely to start: the end of the prompt
    /// and a junction. A state is published at the end of the answer too.
    ReplayBoundaries,
    /// At the replay boundaries and wherever a request stops, and at extra checkpoints along each
    /// prompt. Only adaptive eviction knows to evict those first.
    AsRoomAllows,
    /// At the replay boundaries, and at every multiple of this many tokens.
    Every(usize),
}

/// The settings that all of a cache's groups share.
#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// The number of tokens that one hash adds to the hash before it.
    pub hash_block_size: usize,
    /// The tokens past its end that a hash covers too, because a drafter's keys depend on them.
    pub hash_lookahead: usize,
    /// Whether a hit can end on any hash. A hit that ends inside a block gets a copy of the block.
    pub partial_hash_hits: bool,
    /// Whether a chunk ends at a junction inside a block, so that a state can be published there.
    pub shared_prefix_checkpoint: bool,
    /// Which states and windows to publish.
    pub retention: StateRetention,
    /// The fewest tokens that a chunk may leave of its prefill, because a drafter reads them ahead.
    pub min_last_chunk: usize,
    /// The number of steps that can be dispatched and unfinished at once.
    pub max_steps_in_flight: usize,
    /// Whether the worker saves only the checkpoints that
    /// [`WorkerOps::take_checkpoints`](crate::WorkerOps::take_checkpoints) lists. Otherwise it
    /// finds each by itself, and saves it in the request's row.
    pub detached_checkpoints: bool,
}

impl Settings {
    /// The settings of an engine that has no drafter, runs one step at a time, and publishes all.
    pub fn new(hash_block_size: usize) -> Self {
        Self {
            hash_block_size,
            hash_lookahead: 0,
            partial_hash_hits: false,
            shared_prefix_checkpoint: false,
            retention: StateRetention::All,
            min_last_chunk: 0,
            max_steps_in_flight: 1,
            detached_checkpoints: false,
        }
    }
}
