//! The caller's host memory. All of the crate's `unsafe` is here.

use std::any::Any;
use std::slice;

use crate::error::{Error, Result};
use crate::jobs::Lease;

/// Regions of equally many rows. A block is the same row of every region.
#[derive(Default)]
pub struct Memory {
    pub(crate) blocks: Blocks,
    pub(crate) owner: Option<Box<dyn Any + Send + Sync>>,
}

impl Memory {
    /// Takes the address and length of each region, and what keeps them allocated.
    ///
    /// # Safety
    ///
    /// The regions must be writable for as long as `owner` lives. From a job's start until its end,
    /// nothing else may change its blocks, or read those that it fills.
    pub unsafe fn new(
        regions: &[(*mut u8, usize)],
        num_blocks: usize,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Result<Self> {
        let invalid = |problem: String| Err(Error::InvalidArgument(problem));
        if regions.is_empty() != (num_blocks == 0) {
            return invalid("memory and num_blocks go together".into());
        }
        let mut rows = Vec::new();
        for &(start, length) in regions {
            if length == 0 || length % num_blocks != 0 {
                return invalid(format!("{length} bytes are not {num_blocks} equal rows"));
            }
            rows.push((start.expose_provenance(), length / num_blocks));
        }
        let mut sorted = regions.to_vec();
        sorted.sort_unstable();
        if sorted
            .windows(2)
            .any(|pair| pair[0].0.addr() + pair[0].1 > pair[1].0.addr())
        {
            return invalid("the regions of the memory overlap".into());
        }
        Ok(Self {
            blocks: Blocks { rows, num_blocks },
            owner: Some(owner),
        })
    }
}

#[derive(Default)]
pub struct Blocks {
    /// Each region's address, and the length of its rows.
    rows: Vec<(usize, usize)>,
    pub num_blocks: usize,
}

impl Blocks {
    pub fn block_bytes(&self) -> u64 {
        self.rows.iter().map(|&(_, length)| length as u64).sum()
    }

    /// Returns the segments of a block that is being written to the disk.
    pub fn source<'a>(&self, lease: &'a Lease) -> Vec<&'a [u8]> {
        // SAFETY: a lease keeps the memory allocated and its job open, and no job fills a block
        // that an open job has.
        let segment =
            |(start, length)| unsafe { slice::from_raw_parts(start as *const u8, length) };
        self.spans(lease.block()).map(segment).collect()
    }

    /// Returns the segments of a block that is being read from the disk.
    pub fn destination<'a>(&self, lease: &'a mut Lease) -> Vec<&'a mut [u8]> {
        // SAFETY: as in `source`. A read has its blocks to itself, and leases each one once.
        let segment = |(start, length)| unsafe { slice::from_raw_parts_mut(start, length) };
        self.spans(lease.block()).map(segment).collect()
    }

    fn spans(&self, block: usize) -> impl Iterator<Item = (*mut u8, usize)> {
        assert!(block < self.num_blocks);
        self.rows.iter().map(move |&(address, length)| {
            let start = std::ptr::with_exposed_provenance_mut(address + block * length);
            (start, length)
        })
    }
}
