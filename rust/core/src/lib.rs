//! A paged KV cache as a state machine: no Python, no I/O, no threads, no clock.
//!
//! [`Cache`] is the entry point. It keeps a block table for each request, on top of a pool of
//! reference-counted blocks, a prefix tree that finds them and an [`EvictionPolicy`] that gives
//! them up. [`BlockHasher`] computes the chained hashes that name prefixes.

#![warn(missing_docs)]

mod cache;
mod chain;
mod error;
mod eviction;
mod hasher;
mod layout;
mod pool;
mod ring;
mod tables;
mod tree;

pub use cache::{Bookmark, Cache, Demand, Hit};
pub use chain::{BlockHash, Chain};
pub use error::{Error, Result};
pub use eviction::{EvictionPolicy, Lru};
pub use hasher::{Algorithm, BlockHasher};
pub use layout::{Group, LayerKind, Layout};
pub use tables::Detached;

/// The index of a block in the engine's KV tensors.
pub type BlockId = u32;

/// Engines pad their block tables with block 0, so it is never handed out.
pub const NULL_BLOCK: BlockId = 0;
