//! One suite that both backings pass, and what only CUDA can get wrong.
//!
//! No GPU takes part: the CUDA backing runs against `driver/driver.c`.

mod cuda_faults;
mod cuda_rig;
mod host_rig;
mod suite;

use kvtide_memory::backing::{ByteRange, Reservation};

/// A test's direct access to a device, which bypasses the reservation.
trait Rig {
    /// Creates a new device, and a reservation of `num_pages` on it.
    fn with_pages(num_pages: usize) -> (Self, Reservation)
    where
        Self: Sized;

    /// Reads the bytes at an address, or returns `None` if touching them would be a fault.
    fn read(&self, address: usize, length: usize) -> Option<Vec<u8>>;

    fn fill(&self, address: usize, length: usize, byte: u8);

    /// Returns the memory in use, as the device itself counts it.
    fn bytes_in_use(&self) -> usize;
}

fn range(offset: usize, length: usize) -> ByteRange {
    ByteRange { offset, length }
}
