//! A paged KV cache as a state machine: no Python, no I/O, no threads, no clock.
//!
//! [`Cache`] is the entry point. It keeps a block table for each request, on top of a pool of
//! reference-counted blocks, a prefix tree that finds them and an [`Eviction`] policy that gives
//! them up. Each [`LayerKind`] is a rule for which blocks a table needs, and [`Layout::split`] ends
//! prefill chunks where a recurrent state can be kept. [`BlockHasher`] computes the chained hashes
//! that name prefixes.

#![warn(missing_docs)]

mod cache;
mod chain;
mod claims;
mod error;
mod eviction;
mod hasher;
mod history;
mod kinds;
mod layout;
mod pool;
mod retention;
mod ring;
mod split;
mod states;
mod step;
mod tables;
mod tree;
mod turns;

pub use cache::{
    Bookmark, Cache, Change, Checkpoints, Command, Copies, Demand, Hint, Hit, Label, Misses,
    Moment, NewBlocks, Remap, SavedState,
};
pub use chain::{BlockHash, Chain};
pub use error::{Error, Result};
pub use eviction::Eviction;
pub use hasher::{Algorithm, BlockHasher};
pub use kinds::{Group, LayerKind, Window};
pub use layout::{Layout, Settings};
pub use retention::Retention;
pub use split::aligned_split;
pub use step::{Prompt, Step};
pub use tables::Detached;

/// The index of a block in the engine's KV tensors.
pub type BlockId = u32;

/// Engines pad their block tables with block 0, so it is never handed out.
pub const NULL_BLOCK: BlockId = 0;
