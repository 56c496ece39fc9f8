//! The disk tier's folder: checked blobs, within one size, for any number of processes.
//!
//! A blob is a block's bytes under an identity and a key. The caller gives it a value, and the
//! lowest value is evicted first. There is no daemon, and any process can be killed at any moment.
//! `docs/disk-format.md` describes the files.
//!
//! ```text
//! the caller ──▶ Store ──▶ jobs ──▶ worker ──▶ files ──▶ index     under the folder's lock
//!   never waits                        └─────▶ data                under no lock
//! ```
//!
//! Three rules make it safe:
//!
//! - **Only the checksum is trusted.** It covers a blob's name and bytes, and every read checks it.
//!   So a damaged index, or a writer that wakes after its place was given away, costs only a hit.
//! - **Every file has a greatest length,** and these add up to the folder's size. The size thus
//!   holds even when the accounts are wrong.
//! - **A job ends only when no thread can touch its blocks.** A read that hangs keeps its job open,
//!   so it cannot land in memory that the caller has reused.

#![warn(missing_docs)]

mod admin;
mod data;
mod error;
mod faults;
mod files;
mod folder;
mod format;
mod index;
mod jobs;
#[allow(unsafe_code)]
mod memory;
mod staging;
mod store;
mod timeout;
mod worker;

pub use admin::{clear, status};
pub use error::Error;
pub use index::Usage;
pub use jobs::{Ended, Outcome};
pub use memory::Memory;
pub use store::{Options, Stats, Store};
