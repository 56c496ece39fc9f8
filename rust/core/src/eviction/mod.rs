//! The eviction policies, which choose the cached block to evict when no block is empty.
//!
//! The rest of the cache sees only [`Evictor`]. It tells the evictor what happens to requests and
//! blocks, and asks it for victims. To add a policy, give it a module here and a variant of both
//! [`Eviction`] and [`Evictor`].

mod adaptive;
mod evictor;
mod lru;
mod messages;

pub use evictor::{Eviction, Evictor};
pub use messages::{Batch, Context, EndedRequest, FreePlan, Hint, Queue, WaitingRequest};
