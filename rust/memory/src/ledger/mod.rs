//! The ledger through which engines share a device's KV memory, with no daemon and no common lock.
//!
//! Each engine writes one record, which only it changes, and holds a seat on the roll, which the
//! kernel takes away when it dies. To grow, an engine publishes its raised claim, then reads the
//! record of everyone on the roll, and takes the claim back if the sum is too high or a record
//! cannot be read. Of two that race, at least one sees the other.

mod account;
mod book;
mod error;
mod folder;
mod names;
mod operator;
mod record;
mod roll;
mod rules;
mod share;
mod sys;

pub use account::Account;
pub use error::Error;
pub use folder::default_folder;
pub use operator::{Engine, list_engines, set_limit};
pub use record::{Hold, Record, Terms, UNLIMITED, Usage};
pub use share::fair_shares;
