//! The interface that every backing implements, and the checks that they share.

use super::error::Error;
use super::footprint::Footprint;
use super::ranges::PageRun;

/// An address space that never moves, with memory behind some of its pages. Dropping it frees both.
pub trait Backing: Send {
    /// Returns the address of the first page, which is a multiple of the page size.
    fn address(&self) -> usize;

    /// Returns the number of bytes in a page.
    fn page_size(&self) -> usize;

    /// Returns the number of pages in the address space, mapped or not.
    fn num_pages(&self) -> usize;

    /// Puts memory behind pages that have none. It reads as zeros by the time this returns.
    ///
    /// A failure may leave the runs partly mapped, for [`Backing::unmap`] to clean up.
    fn map(&mut self, runs: &[PageRun]) -> Result<(), Error>;

    /// Frees whatever memory is behind the runs. Nothing may be using it.
    fn unmap(&mut self, runs: &[PageRun]) -> Result<(), Error>;
}

/// Returns the number of pages that a reservation of `num_bytes` takes.
pub fn pages_to_reserve(num_bytes: usize, page_size: usize) -> Result<usize, Error> {
    match num_bytes.div_ceil(page_size) {
        num_pages @ 1..=Footprint::MAX_PAGES => Ok(num_pages),
        _ => Err(Error::InvalidArgument(format!(
            "cannot reserve {num_bytes} bytes: expected 1 to {}",
            Footprint::MAX_PAGES.saturating_mul(page_size)
        ))),
    }
}

/// Panics if a run is empty or out of bounds. A backing's methods are safe to call, so they check
/// this before they touch an address.
pub fn assert_within(runs: &[PageRun], num_pages: usize) {
    let is_within = |run: &PageRun| run.start < run.end && run.end <= num_pages;
    assert!(runs.iter().all(is_within), "pages outside the reservation");
}
