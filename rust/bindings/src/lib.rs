//! `kvtide._native`: argument conversion and typed errors over `kvtide-core`.
//!
//! `python/kvtide/_native.pyi` has the signatures.

mod admission;
mod arguments;
mod disk;
mod disk_tier;
mod errors;
mod hashing;
mod headroom;
mod host;
mod layout;
mod ledger;
mod manager;
mod messages;
mod page_table;
mod pool;
mod reservation;
mod split;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::admission::Admission;
    #[pymodule_export]
    use crate::disk::{DiskStore, clear_disk, disk_status};
    #[pymodule_export]
    use crate::disk_tier::DiskTier;
    #[pymodule_export]
    use crate::hashing::hash_blocks;
    #[pymodule_export]
    use crate::host::HostTier;
    #[pymodule_export]
    use crate::ledger::{
        Account, ByteAllowance, NudgeListener, list_engines, set_budgets, set_limit,
    };
    #[pymodule_export]
    use crate::manager::{DeferredFree, LookupCursor, Manager};
    #[pymodule_export]
    use crate::pool::{BlockPool, Remap};
    #[pymodule_export]
    use crate::reservation::{Footprint, Reservation, page_size};
    #[pymodule_export]
    use crate::split::aligned_split;

    #[pymodule_export]
    const MAX_HASHED_TOKENS: usize = kvtide_core::BlockHasher::MAX_TOKENS;

    #[pymodule_export]
    #[allow(non_upper_case_globals, reason = "Python's name for it")]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
