//! The index of cached prefixes: a tree of block hashes, lookups in it, and its KV events.

mod events;
mod hash_index;
mod lookup;
mod origins;
mod tree;

pub use events::{Event, EventLog};
pub use lookup::{Hit, LookupCursor, OnDisk, Path};
pub use tree::PrefixTree;
