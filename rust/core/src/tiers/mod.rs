//! Tiers: write-back caches below the device, whose capacities add to its own.
//!
//! A tier has a capacity, a cost to load from, and [`transfers`] that end late or fail. The tiers
//! are listed in [`Tier`](crate::Tier). What is copied to each, and when, is decided here. The rest
//! of the core knows only that a block is on the device or in some tier.
//!
//! All are in one prefix tree, and one policy values their blocks. It alone decides which prefix is
//! lost. Where a prefix lies is a cheaper question, and recency answers it.
//!
//! ```text
//!                  store                 the device needs the room
//! on the device ───────────▶ in both ─────────────────────────────▶ on the host
//!       ▲                    │     ▲                                     │
//!       └────────────────────┘     └─────────────────────────────────────┘
//!     the host needs the room                       load
//! ```
//!
//! A device block is *ready* if it can be allocated with nothing lost: it is empty, or it is free
//! and a tier has a copy. [`stores`] keeps enough blocks ready, and an allocation that finds too
//! few waits for it. [`loads`] brings a waiting request's hit back to the device, so that the
//! request starts on an ordinary hit. Behind the host there can be a [`disk`], which engines share.
//!
//! For example, the device and the host have 100 blocks each, both are full, and 10 blocks are in
//! both. They hold 190. A request comes whose 30 blocks are on the host. The policy evicts its 20
//! least valued, and 20 more device blocks are stored in their place. Then the 30 are loaded. Their
//! host copies are now spare, so the next such request evicts nothing.

mod disk;
mod loads;
mod state;
mod stores;
mod transfers;

pub use disk::{
    Disk, DiskFill, DiskHit, DiskJob, DiskKey, DiskOperation, DiskOutcome, DiskState, DiskStats,
    Wanted,
};
pub use loads::LoadStatus;
pub use state::{TierState, TierStats, Tiers};
pub use transfers::Transfer;
