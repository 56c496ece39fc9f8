//! Growing and shrinking an elastic pool. The cache chooses extents, and the engine maps them.
//!
//! A pool shrinks by value, and then by place. [`sizing`] drains the extents that have the fewest
//! blocks to move. [`moves`] evicts what the policy values least, wherever it lies, and copies the
//! rest out of those extents. So the cache ends as if the pool had always been that small.
//!
//! For example, four full extents of 100 blocks shrink to three. The policy's next 100 victims are
//! evicted, of which 30 happen to lie in the extent that leaves. Its other 70 blocks move into the
//! room that the other 70 victims have left.

mod moves;
mod sizing;
mod state;

pub use state::{Elastic, ElasticState, Movable};
