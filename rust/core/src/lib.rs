//! A paged KV cache as a state machine, with no Python, I/O, threads or wall clock.
//!
//! [`Cache`] is the entry point. An engine looks a request's prefix up, allocates blocks for each
//! of its steps, publishes the blocks that it computes so that lookups find them, and frees it.
//!
//! | Module | Job |
//! |---|---|
//! | `config` | Pure rules: the groups of layers, which blocks each needs, and where a chunk ends |
//! | `blocks` | The state and reference count of each block, and the extents of an elastic pool |
//! | `index` | The prefix tree, lookups in it, and KV events |
//! | `requests` | Each request's block tables |
//! | `history` | A ghost cache of past requests, reuse statistics, and the causes of misses |
//! | `eviction` | The policies that choose which cached block to evict |
//! | `admission` | The order in which waiting requests are tried, and which of them are held |
//! | `tiers` | Which blocks are stored to the tiers below the device, and loaded from them |
//! | `pool` | The one place where a block changes state. It has `blocks`, `index` and `eviction` |
//! | `dedup`, `elastic`, `pins`, `steps`, `worker_ops` | One feature each, with its own state |
//! | `saved` | The bytes in which what has been learned outlives a restart |
//! | `cache` | A request's life, on top of all these |
//!
//! A block is *in use* while something holds a reference to it, and *free* otherwise. A free block
//! is *evictable* if it still has a hash, and *empty* if it has none.

#![warn(missing_docs)]

mod admission;
mod block_list;
mod blocks;
mod cache;
mod chain;
mod config;
mod dedup;
mod elastic;
mod error;
mod eviction;
mod hasher;
mod history;
mod ids;
mod index;
mod pins;
mod pool;
mod requests;
mod saved;
mod steps;
mod tiers;
mod worker_ops;

pub use admission::{Admission, AdmissionSettings, AdmissionStats, Arrival, Seconds};
pub use blocks::{Command, Usage};
pub use cache::{
    AllocRequest, BlockHashes, Cache, Connector, DeferredFree, Ending, NewBlocks, WorkerOps,
};
pub use chain::{BlockHash, Chain};
pub use config::{
    Group, LayerKind, Layout, Prompt, Settings, StateRetention, Step, Tier, Window, aligned_split,
};
pub use dedup::{Dedup, RowPatch};
pub use elastic::{Elastic, Movable};
pub use error::{Error, Result};
pub use eviction::{Eviction, Hint};
pub use hasher::{Algorithm, BlockHasher};
pub use history::{LRU_SCALES, Misses};
pub use ids::{AdapterId, BlockId, GroupId, NULL_BLOCK, Weights};
pub use index::{Event, Hit, LookupCursor};
pub use steps::StepId;
pub use tiers::{
    Disk, DiskFill, DiskJob, DiskKey, DiskOperation, DiskOutcome, DiskStats, LoadStatus, TierStats,
    Tiers, Transfer, Wanted,
};
pub use worker_ops::{BlockCopy, Checkpoint, SavedState};
