//! Page reference counting: which pages a set of byte ranges needs.
//!
//! A KV block can straddle two pages, and a page can hold parts of several blocks. So a page needs
//! memory for as long as any range touches it:
//!
//! ```text
//! pages(range)    = floor(offset / page_size) .. ceil((offset + length) / page_size)
//! ref_count(page) = the number of added ranges whose pages include it
//! mapped_bytes    = page_size * the number of pages with ref_count > 0
//! ```
//!
//! [`Footprint`] has a worked example.

use std::collections::HashMap;

use super::error::Error;
use super::ranges::{ByteRange, PageRun};

/// The reference count of each page, with no memory behind it. A call that fails changes nothing.
///
/// With pages of 4 bytes, two blocks of 6 bytes give the counts 1, 2 and 1. Removing the first
/// block frees only page 0, since the second still touches page 1.
///
/// ```
/// use kvtide_memory::backing::{ByteRange, Footprint};
///
/// let [first, second] = [0, 6].map(|offset| ByteRange { offset, length: 6 });
/// let mut footprint = Footprint::new(4)?;
/// footprint.add(&[first])?;
/// assert_eq!(footprint.cost(&[second])?, 4);
/// footprint.add(&[second])?;
/// assert_eq!(footprint.remove(&[first])?, [0..1]);
/// assert_eq!(footprint.mapped_bytes(), 8);
/// # Ok::<(), kvtide_memory::backing::Error>(())
/// ```
#[derive(Debug)]
pub struct Footprint {
    page_size: usize,
    /// The end of the address space.
    limit: usize,
    /// The count of each page, up to the highest page that was ever touched.
    ref_counts: Vec<usize>,
    /// The number of times that each range was added. With page counts alone, removing a range that
    /// was never added could free a page that another range needs.
    ranges: HashMap<ByteRange, usize>,
    num_mapped: usize,
}

impl Footprint {
    /// The most pages in an address space: 4 TiB on the host. It bounds the table of counts.
    pub const MAX_PAGES: usize = 1 << 26;

    /// Creates an empty footprint in the largest address space.
    pub fn new(page_size: usize) -> Result<Self, Error> {
        if page_size == 0 {
            return Err(Error::InvalidArgument("the page size is 0".into()));
        }
        let num_pages = Self::MAX_PAGES.min(usize::MAX / page_size);
        Ok(Self::bounded(page_size, num_pages))
    }

    pub(super) fn bounded(page_size: usize, num_pages: usize) -> Self {
        Self {
            page_size,
            limit: num_pages * page_size,
            ref_counts: Vec::new(),
            ranges: HashMap::new(),
            num_mapped: 0,
        }
    }

    /// Returns the size of the pages that some range touches.
    pub fn mapped_bytes(&self) -> usize {
        self.num_mapped * self.page_size
    }

    /// Returns the amount by which adding the ranges would raise [`Footprint::mapped_bytes`].
    pub fn cost(&self, ranges: &[ByteRange]) -> Result<usize, Error> {
        let num_pages: usize = self.unreferenced(ranges)?.iter().map(PageRun::len).sum();
        Ok(num_pages * self.page_size)
    }

    /// Takes a reference to every page of every range. Ranges may overlap or repeat.
    pub fn add(&mut self, ranges: &[ByteRange]) -> Result<(), Error> {
        self.check_bounds(ranges)?;
        for range in not_empty(ranges) {
            *self.ranges.entry(range).or_default() += 1;
            let pages = self.pages(range);
            if self.ref_counts.len() < pages.end {
                self.ref_counts.resize(pages.end, 0);
            }
            for count in &mut self.ref_counts[pages] {
                self.num_mapped += usize::from(*count == 0);
                *count += 1;
            }
        }
        Ok(())
    }

    /// Drops the references that adding equal ranges took. Returns the pages left with none.
    pub fn remove(&mut self, ranges: &[ByteRange]) -> Result<Vec<PageRun>, Error> {
        let mut removals: HashMap<ByteRange, usize> = HashMap::new();
        for range in not_empty(ranges) {
            let count = removals.entry(range).or_default();
            *count += 1;
            if *count > self.ranges.get(&range).copied().unwrap_or(0) {
                return Err(Error::NotMapped(range));
            }
        }
        for (range, num_removed) in removals {
            match self.ranges[&range] - num_removed {
                0 => self.ranges.remove(&range),
                num_left => self.ranges.insert(range, num_left),
            };
            let pages = self.pages(range);
            for count in &mut self.ref_counts[pages] {
                *count -= num_removed;
                self.num_mapped -= usize::from(*count == 0);
            }
        }
        self.unreferenced(ranges)
    }

    pub(super) fn clear(&mut self) {
        self.ref_counts.clear();
        self.ranges.clear();
        self.num_mapped = 0;
    }

    /// Returns the ranges' pages that have no reference, as sorted runs of the greatest length.
    pub(super) fn unreferenced(&self, ranges: &[ByteRange]) -> Result<Vec<PageRun>, Error> {
        self.check_bounds(ranges)?;
        let mut spans: Vec<PageRun> = not_empty(ranges).map(|range| self.pages(range)).collect();
        spans.sort_unstable_by_key(|span| span.start);
        let mut runs: Vec<PageRun> = Vec::new();
        let mut first_unseen = 0;
        for span in spans {
            let unseen = span.start.max(first_unseen)..span.end;
            first_unseen = first_unseen.max(span.end);
            for page in unseen.filter(|&page| self.ref_counts.get(page).is_none_or(|&n| n == 0)) {
                match runs.last_mut() {
                    Some(run) if run.end == page => run.end += 1,
                    _ => runs.push(page..page + 1),
                }
            }
        }
        Ok(runs)
    }

    fn pages(&self, range: ByteRange) -> PageRun {
        range.offset / self.page_size..(range.offset + range.length).div_ceil(self.page_size)
    }

    fn check_bounds(&self, ranges: &[ByteRange]) -> Result<(), Error> {
        for ByteRange { offset, length } in not_empty(ranges) {
            if offset
                .checked_add(length)
                .is_none_or(|end| end > self.limit)
            {
                return Err(Error::InvalidArgument(format!(
                    "the {length} bytes at offset {offset} end beyond the {} of the address space",
                    self.limit
                )));
            }
        }
        Ok(())
    }
}

fn not_empty(ranges: &[ByteRange]) -> impl Iterator<Item = ByteRange> {
    ranges.iter().copied().filter(|range| range.length > 0)
}
