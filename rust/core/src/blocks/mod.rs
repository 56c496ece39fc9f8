//! The pool's blocks: the state of each, and which of them have memory behind them.
//!
//! Nothing here knows of the prefix tree, the eviction policy or the history. Only the
//! [`Store`](crate::store::Store) changes a block's state, and it tells those of each change.

mod extents;
mod slots;

pub use extents::{Command, ExtentState, Extents};
pub use slots::{Blocks, Usage};
