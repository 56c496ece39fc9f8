//! Elastic memory: address space whose pages can be mapped and unmapped, and the ledger through
//! which engines share a device.
//!
//! The two modules are independent. A worker charges the [`ledger`] before it maps pages from a
//! [`backing`], and credits it after it unmaps them. All of kvtide's `unsafe` is in [`backing`], but
//! for one call in `fork.rs`.

#![warn(missing_docs)]

pub mod backing;
mod fork;
#[forbid(unsafe_code)]
pub mod ledger;
