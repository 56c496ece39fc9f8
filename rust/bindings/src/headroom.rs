//! `MemoryError` in place of an abort.
//!
//! Rust aborts if an allocation fails, and PyO3 panics if one of Python's does, either of which can
//! happen halfway through a change. So each of the library's calls first allocates the most that it
//! could need, and leaves that untouched. If even that fails, nothing has changed yet.

use kvtide_core::{Eviction, Usage};
use kvtide_memory::ballast;
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: ballast::Allocator = ballast::Allocator;

/// Both Python's and the system's allocator take memory from the kernel a megabyte at a time.
const SLACK: usize = 2 << 20;
/// What a call builds for each block that it touches: ids, hashes, plans and Python's objects.
const BYTES_PER_TOUCHED: usize = 384;
/// What a new pool has for each block.
const BYTES_PER_SLOT: usize = 64;
/// What the records of a used block, and of a request, add when their tables double.
const BYTES_PER_USED: usize = 128;
const BYTES_PER_REQUEST: usize = 1024;
/// The history has an index of 32 pools, with a slot for every 512 tokens or for each block.
const POOLS_REMEMBERED: usize = 32;
const TOKENS_PER_INDEX_SLOT: usize = 512;
const MAX_INDEX_SLOTS: usize = 1 << 26;
/// What a slot of that index takes, or adds to the history's entries when they double.
const BYTES_PER_INDEX_SLOT: usize = 20;

/// Raises `MemoryError` unless this many bytes can be allocated now.
pub fn require_bytes(num_bytes: usize) -> PyResult<()> {
    require_with_ballast(0, num_bytes)
}

fn require_with_ballast(num_kept: usize, num_bytes: usize) -> PyResult<()> {
    ballast::require(num_kept, num_bytes.saturating_add(SLACK)).map_err(|_| out_of_memory())
}

/// The same for a call that touches this many blocks, and grows no table.
pub fn require_blocks(num_touched: usize) -> PyResult<()> {
    require_bytes(num_touched.saturating_mul(BYTES_PER_TOUCHED))
}

/// It has no message, since that would need an allocation.
pub fn out_of_memory() -> PyErr {
    PyMemoryError::new_err(())
}

/// A bound on what one call can add to a pool's memory.
pub struct Headroom {
    bytes_per_used: usize,
    history_bytes: usize,
    /// The most blocks that have been in use or cached at once.
    peak_used: usize,
    peak_requests: usize,
    num_requests: usize,
    longest_table: usize,
}

impl Headroom {
    /// Requires the memory for a new pool.
    pub fn new(num_blocks: usize, block_size: usize, eviction: Eviction) -> PyResult<Self> {
        let is_adaptive = eviction != Eviction::Lru;
        let num_tokens = num_blocks * block_size.min(TOKENS_PER_INDEX_SLOT);
        let num_slots =
            (POOLS_REMEMBERED * num_tokens / TOKENS_PER_INDEX_SLOT).min(MAX_INDEX_SLOTS);
        let history_bytes = usize::from(is_adaptive) * num_slots * BYTES_PER_INDEX_SLOT;
        require_bytes(num_blocks * BYTES_PER_SLOT + history_bytes)?;
        Ok(Self {
            bytes_per_used: BYTES_PER_USED * (1 + usize::from(is_adaptive)),
            history_bytes,
            peak_used: 0,
            peak_requests: 0,
            num_requests: 0,
            longest_table: 0,
        })
    }

    /// Requires the memory for a call that changes the pool, and touches this many blocks.
    pub fn require(&self, num_touched: usize) -> PyResult<()> {
        let growth = self.peak_used * self.bytes_per_used
            + self.peak_requests * BYTES_PER_REQUEST
            + self.history_bytes;
        require_with_ballast(growth, num_touched.saturating_mul(BYTES_PER_TOUCHED))
    }

    /// Requires the memory for a call like `reset`, which may also touch any request's table.
    pub fn require_for_all(&self, num_touched: usize) -> PyResult<()> {
        self.require(num_touched.saturating_add(self.longest_table))
    }

    /// Updates the peaks for a request that has, or is enqueued for, a table of this length.
    pub fn note_table(&mut self, length: usize, usage: Usage) {
        self.longest_table = self.longest_table.max(length);
        self.peak_used = self.peak_used.max(usage.in_use + usage.evictable);
    }

    pub fn note_arrival(&mut self) {
        self.num_requests += 1;
        self.peak_requests = self.peak_requests.max(self.num_requests);
    }

    pub fn note_departure(&mut self) {
        self.num_requests -= 1;
    }
}

impl Drop for Headroom {
    /// Gives the ballast back. All pools share it, and any other takes it again at its next call.
    fn drop(&mut self) {
        ballast::release();
    }
}
