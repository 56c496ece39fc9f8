//! What the cache knows of each request that has blocks.

mod conversations;
mod states;
mod table;
mod tables;

pub use conversations::Conversations;
pub use table::{Row, Table};
pub use tables::{PerTable, TableId, Tables, UnusedName};
