//! The eviction policies, which choose the cached block to evict when no block is empty.
//!
//! The rest of the cache sees only [`Evictor`]. It tells the evictor what happens to requests and
//! blocks, and asks it for victims. To add a policy, give it a module here, a variant of both
//! [`Eviction`] and [`Evictor`], and a value of the option `eviction` in `_options.py`. It then
//! ignores the optional calls, as LRU does, until you give it an arm in them.

mod adaptive;
mod evictor;
mod lru;
mod messages;

pub use adaptive::SavedPolicy;
pub use evictor::{Eviction, Evictor};
pub use messages::{Batch, Context, EndedRequest, FreePlan, Hint, Queue, WaitingRequest};
