//! Adaptive eviction. It is close to Least Hit Density (LHD; Beckmann, Chen and Cidon, NSDI 2018).
//!
//! A block's *hit density* is the number of hits to expect for each admission that it stays cached.
//! The [history](crate::history) learns that for each class of tokens at each age. A block's score
//! is
//!
//! ```text
//! score = hit_density(class, age) * 8^level,    level = -sign(priority) * bit_length(|priority|)
//! ```
//!
//! The victim is a block that nothing depends on ([`dependants`]), chosen in this order:
//!
//! 1. A block in the evict-first queue: a spare copy, a prefix that its client has released, a
//!    state that its conversation has left behind, or attention that no state can serve any more.
//! 2. The block with the lowest score. Of equals, the oldest goes first.
//! 3. If something depends on every block, the weakest [soft pin](soft_pins) is dropped, and the
//!    choice starts again. With no soft pin left, the oldest run loses its last block. So the
//!    policy never makes an allocation fail.
//!
//! For example, take a chat turn that was freed 200 admissions ago, with a density of 0.004, and a
//! one-off prompt that was freed 5 ago, with 0.001. LRU would evict the chat. Here the one-off
//! prompt goes, from its last block. But if the chat has priority 1, it scores 0.0005 and goes
//! first.

mod dependants;
mod free;
mod lookahead;
mod policy;
mod runs;
mod soft_pins;
mod ttl;

pub use policy::Adaptive;
