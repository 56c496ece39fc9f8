//! A ballast: address space that is kept for the moment when a pool's tables double.
//!
//! To find out whether hundreds of megabytes can be allocated takes two system calls, which would
//! cost a small call a hundred times its own work. So that much is allocated once and never
//! touched. It is given back just before any large allocation, and the next call takes it again.

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::TryReserveError;
use std::hint::black_box;
use std::sync::{Mutex, PoisonError};

/// The smallest allocation for which the ballast is given back.
const LARGE: usize = 64 << 10;

static BALLAST: Mutex<Vec<u8>> = Mutex::new(Vec::new());

/// Makes the ballast at least `num_kept` bytes, and checks that `num_spare` more could be had.
pub fn require(num_kept: usize, num_spare: usize) -> Result<(), TryReserveError> {
    // While this holds the lock, its own allocations cannot give the ballast back.
    let mut ballast = BALLAST.lock().unwrap_or_else(PoisonError::into_inner);
    if ballast.capacity() < num_kept {
        *ballast = Vec::new();
        // The margin keeps a growing pool from coming here at every call.
        ballast.try_reserve_exact(num_kept.saturating_add(num_kept / 8))?;
    }
    let mut probe = Vec::<u8>::new();
    let outcome = probe.try_reserve_exact(num_spare);
    // The compiler may otherwise leave out an allocation that nothing reads.
    black_box(&probe);
    outcome
}

/// Gives the ballast back, unless a `require` is under way.
pub fn release() {
    if let Ok(mut ballast) = BALLAST.try_lock() {
        *ballast = Vec::new();
    }
}

fn make_room_for(num_bytes: usize) {
    if num_bytes >= LARGE {
        release();
    }
}

/// The system's allocator, which first gives the ballast back. It must be the global one.
pub struct Allocator;

// SAFETY: every call goes to the system's allocator unchanged, and none unwinds.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        make_room_for(layout.size());
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        make_room_for(layout.size());
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        make_room_for(new_size);
        // SAFETY: the caller's contract is the same.
        unsafe { System.realloc(pointer, layout, new_size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}
