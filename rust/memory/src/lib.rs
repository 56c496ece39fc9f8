//! Elastic memory: address space whose pages come and go, and the ledger that engines share.
//!
//! All of kvtide's `unsafe` is in this crate.

#![warn(missing_docs)]

pub mod backing;
pub mod ledger;
