//! Reserved address space, and the pages behind it.
//!
//! A [`Reservation`] takes byte ranges. Its [`Footprint`] turns them into the pages that come or
//! go, and its [`Backing`] asks the operating system or the CUDA driver for those.

mod cuda;
mod error;
mod footprint;
mod host;
mod reservation;

use std::ops::Range;

pub use cuda::{CudaBacking, CudaDevice};
pub use error::Error;
pub use footprint::{ByteRange, Footprint};
pub use host::HostBacking;
pub use reservation::Reservation;

/// Consecutive pages, by their index in the address space.
pub type Run = Range<usize>;

/// Address space that never moves, with memory behind some of its pages. Dropping frees both.
pub trait Backing: Send {
    /// Where the first page starts: a multiple of the page size.
    fn address(&self) -> usize;

    /// Bytes in one page.
    fn page_size(&self) -> usize;

    /// Pages of address space.
    fn num_pages(&self) -> usize;

    /// Puts memory behind pages that have none. It reads as zeros by the time this returns.
    ///
    /// A failure may leave the runs partly mapped, for [`Backing::unmap`] to clean up.
    fn map(&mut self, runs: &[Run]) -> Result<(), Error>;

    /// Gives back whatever memory is behind the runs. Nothing may be using it.
    fn unmap(&mut self, runs: &[Run]) -> Result<(), Error>;
}

/// How many pages a reservation of `num_bytes` takes.
fn pages_to_reserve(num_bytes: usize, page_size: usize) -> Result<usize, Error> {
    match num_bytes.div_ceil(page_size) {
        num_pages @ 1..=Footprint::MAX_PAGES => Ok(num_pages),
        _ => Err(Error::InvalidArgument(format!(
            "cannot reserve {num_bytes} bytes: expected 1 to {}",
            Footprint::MAX_PAGES.saturating_mul(page_size)
        ))),
    }
}

/// The backings are safe to call, so they check this before they touch an address.
fn assert_within(runs: &[Run], num_pages: usize) {
    let is_within = |run: &Run| run.start < run.end && run.end <= num_pages;
    assert!(runs.iter().all(is_within), "pages outside the reservation");
}
