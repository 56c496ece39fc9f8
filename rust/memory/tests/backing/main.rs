//! One suite that both backings pass, and what only CUDA can get wrong.
//!
//! No GPU takes part: the CUDA backing runs against `driver/driver.c`.

mod cuda_faults;
mod cuda_rig;
mod host_rig;
mod suite;

use kvtide_memory::backing::{ByteRange, Reservation};

/// A device, as seen from beside the reservation.
trait Rig {
    /// A device of its own, and a reservation of `num_pages` on it.
    fn with_pages(num_pages: usize) -> (Self, Reservation)
    where
        Self: Sized;

    /// The bytes at an address, or `None` if to touch them would be a fault.
    fn read(&self, address: usize, length: usize) -> Option<Vec<u8>>;

    fn fill(&self, address: usize, length: usize, byte: u8);

    /// The memory in use, by the device's own account.
    fn bytes_in_use(&self) -> usize;
}

fn range(offset: usize, length: usize) -> ByteRange {
    ByteRange { offset, length }
}
