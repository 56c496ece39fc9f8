//! The device lock: Lamport's bakery algorithm, with leases.
//!
//! A starting engine measures the device's free memory, so its neighbours must not map any
//! meanwhile. It queues for the lock in its own record. It first publishes ticket 0, which makes
//! others wait while it reads their tickets, and then publishes its real one.
//!
//! ```text
//! ticket = max(now, every ticket that can be read) + 1
//! owner  = the member with the lowest (ticket, name), of those renewed within LEASE_MS
//! ```
//!
//! For example, `chat` and `code` both draw 1,001 at 1,000 ms, and `chat` owns the lock by its
//! name. If its process is then stopped, its lease expires at 4,000 ms and `code` owns the lock.

use super::record::{DeviceLock, LEASE_MS, Record, are_one_engine};

/// Returns the owner's entry, unless the owner belongs to the first record's engine.
pub fn neighbours_lock(records: &[Record], now: u64) -> Option<DeviceLock> {
    let index = lock_owner(records, now)?;
    records[index]
        .device_lock
        .filter(|_| !are_one_engine(records, 0, index))
}

/// Returns the owner's index.
pub fn lock_owner(records: &[Record], now: u64) -> Option<usize> {
    (records.iter().enumerate())
        .filter_map(|(index, record)| Some((index, record, record.device_lock?)))
        .filter(|(_, _, lock)| now.abs_diff(lock.renewed_at) < LEASE_MS)
        .min_by_key(|(_, record, lock)| (lock.ticket, &record.name))
        .map(|(index, ..)| index)
}
