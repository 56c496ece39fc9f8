//! The history of past requests, whether or not their blocks are still cached.
//!
//! It is a *ghost cache*: it remembers prefixes for much longer than the pool can hold them, at a
//! few bytes each. Each request is compared with it as it starts, for three uses. That shows
//! how soon each [`Class`] of tokens is reused, and adaptive eviction scores blocks by that
//! [`HitDensity`]. It also shows why the request's other tokens missed, for [`Misses`]. And it
//! shows what LRU would have hit, for the request's [`Outcome`].
//!
//! [`LruEstimates`] stands apart from that. It is for operators, and no decision depends on it.
//!
//! Time is in *ticks*, one for each request that starts. Unlike seconds, they repeat exactly.

mod class;
mod ghost_index;
mod ghosts;
mod hazard;
mod lru_estimates;
mod lru_queue;
mod misses;
mod recorder;
mod scan;
mod segment;
mod shadow_lru;
mod tasks;

pub use class::Class;
pub use hazard::HitDensity;
pub use lru_estimates::{LRU_SCALES, LruEstimates};
pub use misses::{Loss, Misses};
pub use recorder::{Found, History, Outcome};
pub use segment::Segment;
