//! A thread's own pages, for blobs that are not moved straight to or from the caller's memory.

use memmap2::{Advice, MmapMut};

use crate::error::Result;
use crate::format::PAGE;

const HUGE_PAGE: usize = 2 << 20;
/// A virtual disk pays for each piece of memory in a request. For pieces shorter than this, that
/// is more than a copy costs, after which the checksum also finds its bytes in the CPU's cache.
const MIN_DIRECT_BYTES: usize = 64 << 10;

/// Whether direct I/O can take these segments where they lie, and gains by it.
pub fn can_go_straight(segments: &[impl AsRef<[u8]>]) -> bool {
    segments.iter().map(AsRef::as_ref).all(|segment| {
        let is_whole_pages = (segment.as_ptr().addr() | segment.len()) % PAGE as usize == 0;
        is_whole_pages && segment.len() >= MIN_DIRECT_BYTES
    })
}

#[derive(Default)]
pub struct Staging(Option<MmapMut>);

impl Staging {
    /// Returns this many bytes, which start on a huge page and hold whatever they held.
    pub fn get(&mut self, num_bytes: u64) -> Result<&mut [u8]> {
        let length = (num_bytes as usize).next_multiple_of(HUGE_PAGE) + HUGE_PAGE;
        let pages = match self.0.take().filter(|pages| pages.len() >= length) {
            Some(pages) => pages,
            None => {
                let pages = MmapMut::map_anon(length)?;
                // Ordinary pages are slower, but work.
                let _ = pages.advise(Advice::HugePage);
                pages
            }
        };
        let pages = self.0.insert(pages);
        let start = pages.as_ptr().align_offset(HUGE_PAGE);
        Ok(&mut pages[start..][..num_bytes as usize])
    }
}
