//! `kvtide.Remap` is defined beside its pool, since each refers to the other.

pub use crate::pool::Remap;
