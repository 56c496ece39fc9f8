//! The pool's blocks: the state of each, and which of them have memory behind them.
//!
//! Nothing here knows of the prefix tree, the eviction policy or the history. Only the
//! [`Pool`](crate::pool::Pool) changes a block's state, and it updates those to match.

mod extents;
mod slots;

pub use extents::{Command, ExtentState, Extents};
pub use slots::{Blocks, Usage};
