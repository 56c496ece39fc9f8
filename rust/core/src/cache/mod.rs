//! A request's life: it is looked up, allocated, grown step by step, published and freed.
//!
//! Each operation checks first and changes state after, so a refused call changes nothing.

mod allocate;
mod checkpoints;
mod connector;
mod extra_checkpoints;
mod free;
mod grow;
mod learned;
mod lookup;
mod publish;
mod state;
mod weights;
mod worker;

pub use allocate::AllocRequest;
pub use connector::{BlockHashes, Connector};
pub use free::{DeferredFree, Ending};
pub use grow::NewBlocks;
pub use state::{Cache, StepInProgress};
pub use worker::WorkerOps;
