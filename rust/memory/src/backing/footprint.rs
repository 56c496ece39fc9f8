//! Which pages a set of byte ranges needs.

use std::collections::HashMap;

use super::{Error, Run};

/// Bytes of a reservation. It may start and end anywhere in a page.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct ByteRange {
    /// The first byte.
    pub offset: usize,
    /// How many bytes. An empty range needs no page, and is not recorded.
    pub length: usize,
}

/// Counts the ranges that touch each page. A call that fails has changed nothing.
#[derive(Debug)]
pub struct Footprint {
    page_size: usize,
    /// The end of the address space.
    limit: usize,
    /// By page, as far as the highest that was ever touched.
    references: Vec<usize>,
    /// How often each range was added. The page counts alone would let a stray removal take a
    /// page from under the range that shares it.
    ranges: HashMap<ByteRange, usize>,
    num_mapped: usize,
}

impl Footprint {
    /// Bounds the table of counts. That is 4 TiB of the host's pages.
    pub const MAX_PAGES: usize = 1 << 26;

    /// An empty footprint, in the largest address space.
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
            references: Vec::new(),
            ranges: HashMap::new(),
            num_mapped: 0,
        }
    }

    /// Bytes in the pages that some range touches.
    pub fn mapped_bytes(&self) -> usize {
        self.num_mapped * self.page_size
    }

    /// By how much adding the ranges would raise [`Footprint::mapped_bytes`].
    pub fn cost(&self, ranges: &[ByteRange]) -> Result<usize, Error> {
        let num_pages: usize = self.missing(ranges)?.iter().map(Run::len).sum();
        Ok(num_pages * self.page_size)
    }

    /// Takes a reference to every page of every range. Ranges may overlap or repeat.
    pub fn add(&mut self, ranges: &[ByteRange]) -> Result<(), Error> {
        self.check_bounds(ranges)?;
        for range in not_empty(ranges) {
            *self.ranges.entry(range).or_default() += 1;
            let pages = self.pages(range);
            if self.references.len() < pages.end {
                self.references.resize(pages.end, 0);
            }
            for count in &mut self.references[pages] {
                self.num_mapped += usize::from(*count == 0);
                *count += 1;
            }
        }
        Ok(())
    }

    /// Drops the references that adding equal ranges took. Returns the pages left with none.
    pub fn remove(&mut self, ranges: &[ByteRange]) -> Result<Vec<Run>, Error> {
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
            for count in &mut self.references[pages] {
                *count -= num_removed;
                self.num_mapped -= usize::from(*count == 0);
            }
        }
        self.missing(ranges)
    }

    pub(super) fn clear(&mut self) {
        self.references.clear();
        self.ranges.clear();
        self.num_mapped = 0;
    }

    /// The pages of the ranges that have no reference, in order, in runs as long as can be.
    pub(super) fn missing(&self, ranges: &[ByteRange]) -> Result<Vec<Run>, Error> {
        self.check_bounds(ranges)?;
        let mut spans: Vec<Run> = not_empty(ranges).map(|range| self.pages(range)).collect();
        spans.sort_unstable_by_key(|span| span.start);
        let mut runs: Vec<Run> = Vec::new();
        let mut first_unseen = 0;
        for span in spans {
            let unseen = span.start.max(first_unseen)..span.end;
            first_unseen = first_unseen.max(span.end);
            for page in unseen.filter(|&page| self.references.get(page).is_none_or(|&n| n == 0)) {
                match runs.last_mut() {
                    Some(run) if run.end == page => run.end += 1,
                    _ => runs.push(page..page + 1),
                }
            }
        }
        Ok(runs)
    }

    fn pages(&self, range: ByteRange) -> Run {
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
