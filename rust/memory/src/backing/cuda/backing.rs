//! The CUDA backing, which runs every call on its pages inside the device's primary context.

use std::slice;

use super::device::{Context, CudaDevice};
use super::pages::Pages;
use crate::backing::error::Error;
use crate::backing::interface::{Backing, assert_within, pages_to_reserve};
use crate::backing::ranges::PageRun;

/// A backing of one GPU's memory, in its primary context. Any thread may call it.
pub struct CudaBacking {
    context: Context,
    pages: Pages,
}

impl CudaBacking {
    /// Reserves `num_bytes`, rounded up to whole pages.
    pub fn reserve(device: &CudaDevice, num_bytes: usize) -> Result<Self, Error> {
        let num_pages = pages_to_reserve(num_bytes, device.page_size())?;
        // The backing is built first, so that its drop cleans up after a failure halfway.
        let mut backing = Self {
            context: Context::retain(device)?,
            pages: Pages::new(device, num_pages),
        };
        backing.context.run(|driver| backing.pages.open(driver))?;
        Ok(backing)
    }
}

impl Backing for CudaBacking {
    fn address(&self) -> usize {
        self.pages.address_of(0) as usize
    }

    fn page_size(&self) -> usize {
        self.pages.page_size
    }

    fn num_pages(&self) -> usize {
        self.pages.num_pages
    }

    fn map(&mut self, runs: &[PageRun]) -> Result<(), Error> {
        assert_within(runs, self.num_pages());
        self.context.run(|driver| self.pages.map(driver, runs))
    }

    fn unmap(&mut self, runs: &[PageRun]) -> Result<(), Error> {
        assert_within(runs, self.num_pages());
        self.context.run(|driver| self.pages.unmap(driver, runs))
    }
}

impl Drop for CudaBacking {
    fn drop(&mut self) {
        let everything = 0..self.num_pages();
        // After a failure the rest leaks, which is safer than to free what may be in use.
        let _ = self.context.run(|driver| {
            // Kernels may still be running, since Python can collect a reservation at any time.
            // SAFETY: a context is current.
            unsafe { driver.wait_for_context() }?;
            self.pages.unmap(driver, slice::from_ref(&everything))?;
            self.pages.close(driver)
        });
    }
}
