//! Byte ranges over a backing's pages.

use std::slice;

use super::{Backing, ByteRange, Error, Footprint};

/// Address space in which a page has memory for as long as a mapped range touches it.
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

    /// Where offset 0 is. It never changes.
    pub fn address(&self) -> usize {
        self.backing.address()
    }

    /// Bytes of address space: whole pages.
    pub fn num_bytes(&self) -> usize {
        self.backing.num_pages() * self.page_size()
    }

    /// Bytes in one page.
    pub fn page_size(&self) -> usize {
        self.backing.page_size()
    }

    /// Bytes in the pages that mapped ranges touch.
    pub fn mapped_bytes(&self) -> usize {
        self.footprint.mapped_bytes()
    }

    /// Maps all of the ranges or none. New pages are zero; those already mapped keep their bytes.
    pub fn map(&mut self, ranges: &[ByteRange]) -> Result<(), Error> {
        let runs = self.footprint.missing(ranges)?;
        if !runs.is_empty()
            && let Err(error) = self.backing.map(&runs)
        {
            // A rollback that fails is no ordinary miss, so its error comes first.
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
