//! Elastic memory: address space whose pages can be mapped and unmapped, and the ledger through
//! which engines share a device.
//!
//! The modules are independent. A worker charges the [`ledger`] before it maps pages from a
//! [`backing`], and credits it after it unmaps them. The [`ballast`] is for the library's
//! `MemoryError`. All of the crate's `unsafe` is in [`backing`] and [`ballast`], but for one call in
//! `fork.rs`.

#![warn(missing_docs)]

pub mod backing;
pub mod ballast;
mod fork;
#[forbid(unsafe_code)]
pub mod ledger;
