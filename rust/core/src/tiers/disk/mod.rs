//! The disk: a tier behind the host that other engines share, and that outlives this one.
//!
//! Others add to the disk and evict from it at any time, so its blocks are not in the prefix tree,
//! and the core remembers nothing of what it holds. It asks, by [`jobs`] that end late or fail.
//!
//! ```text
//!           store          write          a request ends:   keep ──▶ write what is missing
//! device ◀────────▶ host ◀────────▶ disk
//!           load            read          a request comes:  find ──▶ read what is there
//! ```
//!
//! [`fetches`] brings a waiting request's prefix to the host, by [`finds`] and [`reads`]. From there
//! it is loaded as usual.
//!
//! [`writes`] offers the disk each request that ends. The eviction policy says how likely each part
//! is to be reused, which decides whether it is written and how long the disk keeps it. A full
//! disk gets only a [`selection`], and is then the [`backing`] by which memory can keep the rest.
//!
//! For example, a conversation's third turn comes to an engine that has only its system prompt. The
//! disk has the first two turns, so they are read while the request waits. When it ends, the disk
//! raises the value of those two, and gets the third.

mod backing;
mod fetches;
mod finds;
mod jobs;
mod reads;
mod selection;
mod speed;
mod state;
mod writes;

pub use fetches::{DiskHit, Wanted};
pub use jobs::{DiskJob, DiskKey, DiskOperation, DiskOutcome};
pub use state::{Disk, DiskState, DiskStats};
pub use writes::DiskFill;
