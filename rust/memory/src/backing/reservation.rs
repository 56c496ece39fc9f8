//! The reservation, which maps and unmaps byte ranges on a backing's pages.

use std::slice;

use super::error::Error;
use super::footprint::Footprint;
use super::interface::Backing;
use super::ranges::ByteRange;

/// An address space in which a page has memory for as long as a mapped range touches it.
///
/// ```
/// use kvtide_memory::backing::{ByteRange, HostBacking, Reservation};
///
/// let mut reservation = Reservation::new(HostBacking::reserve(1 << 30)?);
/// let page = reservation.page_size();
/// let block = ByteRange { offset: page - 1, length: 2 };
/// reservation.map(&[block])?;
/// assert_eq!(reservation.mapped_bytes(), 2 * page);
/// reservation.unmap(&[block])?;
/// assert_eq!(reservation.mapped_bytes(), 0);
/// # Ok::<(), kvtide_memory::backing::Error>(())
/// ```
pub struct Reservation {
    backing: Box<dyn Backing>,
    footprint: Footprint,
}

impl Reservation {
    /// Takes over a backing that has nothing mapped.
    pub fn new(backing: impl Backing + 'static) -> Self {
        Self {
            footprint: Footprint::bounded(backing.page_size(), backing.num_pages()),
            backing: Box::new(backing),
        }
    }

    /// Returns the address of offset 0, which never changes.
    pub fn address(&self) -> usize {
        self.backing.address()
    }

    /// Returns the size of the address space, which is a whole number of pages.
    pub fn num_bytes(&self) -> usize {
        self.backing.num_pages() * self.page_size()
    }

    /// Returns the number of bytes in a page.
    pub fn page_size(&self) -> usize {
        self.backing.page_size()
    }

    /// Returns the size of the pages that mapped ranges touch.
    pub fn mapped_bytes(&self) -> usize {
        self.footprint.mapped_bytes()
    }

    /// Maps all of the ranges or none. New pages are zero; those already mapped keep their bytes.
    pub fn map(&mut self, ranges: &[ByteRange]) -> Result<(), Error> {
        let runs = self.footprint.unreferenced(ranges)?;
        if !runs.is_empty()
            && let Err(error) = self.backing.map(&runs)
        {
            // A failed rollback is worse than a lack of memory, so its error takes precedence.
            self.backing.unmap(&runs)?;
            return Err(error);
        }
        self.footprint.add(ranges)
    }

    /// Undoes a map of equal ranges. The caller has waited for all work that touches them.
    ///
    /// [`Error::NotMapped`] changes nothing. After a failure of the backing the ranges count as
    /// unmapped, and memory that it could not give back waits for [`Reservation::clear`].
    pub fn unmap(&mut self, ranges: &[ByteRange]) -> Result<(), Error> {
        let runs = self.footprint.remove(ranges)?;
        if runs.is_empty() {
            return Ok(());
        }
        self.backing.unmap(&runs)
    }

    /// Unmaps everything, and keeps the addresses. The caller has waited for all work.
    pub fn clear(&mut self) -> Result<(), Error> {
        self.footprint.clear();
        let everything = 0..self.backing.num_pages();
        self.backing.unmap(slice::from_ref(&everything))
    }
}
