//! The two units of a reservation: ranges of bytes, and runs of pages.

use std::ops::Range;

/// A range of a reservation's bytes. It may start and end anywhere in a page.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct ByteRange {
    /// The offset of the first byte.
    pub offset: usize,
    /// The number of bytes. An empty range needs no page, and is not recorded.
    pub length: usize,
}

/// A run of consecutive pages, by their indices in the address space.
pub type PageRun = Range<usize>;
