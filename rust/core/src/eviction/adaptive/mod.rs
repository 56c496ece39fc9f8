//! Adaptive eviction. It is close to Least Hit Density (LHD; Beckmann, Chen and Cidon, NSDI 2018),
//! behind an LRU window that widens whenever what has been learned stops predicting.
//!
//! A block's *hit density* is its expected hits per tick in the cache.
//! The [history](crate::history) counts a tick for each request that starts, and learns the density
//! of each class of tokens at each age. A block's [score](scores) is
//!
//! ```text
//! score = hit_density(class, age) * 8^level,    level = -sign(priority) * bit_length(|priority|)
//! ```
//!
//! It is an eighth of that if a full disk has the block, so that memory keeps what the disk lacks.
//!
//! The [victim] is a block that nothing depends on ([`dependants`]), chosen in this order:
//!
//! 1. A block in the evict-first queue: a spare copy, a prefix that its client has released, a
//!    state that its conversation has left behind, or attention that no state can serve any more.
//! 2. The block with the lowest score, among those older than the [recency window](recency).
//! 3. The oldest block in that window. A block in a [reserve](reserves) goes before either of these
//!    two only if its score is lower, and a reserved prefix never goes in a burst.
//! 4. If something depends on every block, the weakest [soft pin](soft_pins) is dropped, and the
//!    choice starts again. With no soft pin left, the oldest run loses its last block. So the
//!    policy never makes an allocation fail.
//!
//! For example, take a chat turn that was freed 200 ticks ago, with a density of 0.004, and a
//! one-off prompt that was freed 20 ago, with 0.001. LRU would evict the chat. Here the one-off
//! prompt goes, from its last block, unless the window has widened to 20.

mod claims;
mod dependants;
mod free;
mod lookahead;
mod policy;
mod recency;
mod reserves;
mod runs;
mod scores;
mod soft_pins;
mod ttl;
mod victim;

pub use policy::{Adaptive, SavedPolicy};
