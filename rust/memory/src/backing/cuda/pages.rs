//! The driver's allocations behind one reservation. Every call needs the context to be current.
//!
//! Each page is an allocation of its own, since the driver cannot unmap part of one. One call
//! can unmap several whole ones that are adjacent, as NVIDIA's samples for these calls do.

use std::collections::BTreeMap;
use std::ffi::c_int;

use super::device::CudaDevice;
use super::driver::{Access, Address, Driver, Handle, Opaque, Properties, STREAM_NON_BLOCKING};
use crate::backing::error::Error;
use crate::backing::ranges::PageRun;

/// One page's physical memory. The driver frees it once it is both unmapped and released.
struct Allocation {
    handle: Handle,
    is_mapped: bool,
}

/// A range of GPU addresses, and the allocation behind each page that has one.
pub struct Pages {
    pub page_size: usize,
    pub num_pages: usize,
    device: c_int,
    start: Option<Address>,
    /// The stream that zeroes new pages. It is non-blocking, so it never queues behind the model's
    /// kernels.
    stream: Option<Opaque>,
    is_zeroing: bool,
    allocations: BTreeMap<usize, Allocation>,
}

impl Pages {
    pub fn new(device: &CudaDevice, num_pages: usize) -> Self {
        Self {
            page_size: device.page_size(),
            num_pages,
            device: device.id,
            start: None,
            stream: None,
            is_zeroing: false,
            allocations: BTreeMap::new(),
        }
    }

    /// Reserves the addresses and creates the stream.
    pub fn open(&mut self, driver: &Driver) -> Result<(), Error> {
        let (mut start, mut stream) = (0, Opaque::default());
        let size = self.num_pages * self.page_size;
        // SAFETY: the size is a multiple of the granularity, which is a power of two.
        unsafe { driver.reserve(&mut start, size, self.page_size, 0, 0) }?;
        self.start = Some(start);
        // SAFETY: a context is current.
        unsafe { driver.create_stream(&mut stream, STREAM_NON_BLOCKING) }?;
        self.stream = Some(stream);
        Ok(())
    }

    /// Undoes as much of `open` as succeeded. Nothing may be mapped.
    pub fn close(&mut self, driver: &Driver) -> Result<(), Error> {
        if let Some(stream) = self.stream.take() {
            // SAFETY: the stream is ours.
            unsafe { driver.destroy_stream(stream) }?;
        }
        if let Some(start) = self.start.take() {
            // SAFETY: this is exactly what was reserved.
            unsafe { driver.free_addresses(start, self.num_pages * self.page_size) }?;
        }
        Ok(())
    }

    pub fn address_of(&self, page: usize) -> Address {
        self.start.expect("the pages are open") + (page * self.page_size) as Address
    }

    /// Allocates, maps and zeroes the runs' pages.
    pub fn map(&mut self, driver: &Driver, runs: &[PageRun]) -> Result<(), Error> {
        // An unmap that failed may have left some of these pages behind.
        self.unmap(driver, runs)?;
        // All pages are allocated first, so that running out of memory wastes no zeroing.
        for page in runs.iter().cloned().flatten() {
            self.allocate(driver, page)?;
        }
        let stream = self.stream.expect("the pages are open");
        for run in runs {
            let (start, size) = (self.address_of(run.start), run.len() * self.page_size);
            // SAFETY: the whole run is mapped.
            unsafe { driver.set_access(start, size, &Access::read_write(self.device), 1) }?;
            // The driver does not promise zeros, and the last owner may be another engine.
            self.is_zeroing = true;
            // SAFETY: the run is writable, and is not unmapped until the stream is waited for.
            unsafe { driver.queue_fill(start, 0, size, stream) }?;
        }
        self.finish_zeroing(driver)
    }

    /// Frees the runs' pages. It goes on after a page that fails, which it keeps for another try.
    pub fn unmap(&mut self, driver: &Driver, runs: &[PageRun]) -> Result<(), Error> {
        // A map that failed may have left zeroing queued.
        self.finish_zeroing(driver)?;
        let allocated = runs
            .iter()
            .flat_map(|run| self.allocations.range(run.clone()));
        let allocated: Vec<usize> = allocated.map(|(&page, _)| page).collect();
        let is_mapped = |page: &usize| self.allocations[page].is_mapped;
        let mapped: Vec<usize> = allocated.iter().copied().filter(is_mapped).collect();
        let mut outcome = Ok(());
        // An unmap waits for the device, so adjacent pages share one call.
        for adjacent in mapped.chunk_by(|page, next| page + 1 == *next) {
            outcome = outcome.and(self.unmap_adjacent(driver, adjacent));
        }
        for page in allocated {
            outcome = outcome.and(self.release_if_unmapped(driver, page));
        }
        outcome
    }

    fn allocate(&mut self, driver: &Driver, page: usize) -> Result<(), Error> {
        let (mut handle, properties) = (0, Properties::private_to(self.device));
        // SAFETY: the size is the granularity.
        unsafe { driver.create(&mut handle, self.page_size, &properties, 0) }?;
        // SAFETY: the page is within our addresses, and has no mapping.
        let outcome = unsafe { driver.map(self.address_of(page), self.page_size, 0, handle, 0) };
        let is_mapped = outcome.is_ok();
        self.allocations
            .insert(page, Allocation { handle, is_mapped });
        outcome
    }

    fn unmap_adjacent(&mut self, driver: &Driver, pages: &[usize]) -> Result<(), Error> {
        // SAFETY: these are whole mappings, and no work is queued on them.
        unsafe { driver.unmap(self.address_of(pages[0]), pages.len() * self.page_size) }?;
        for (_, allocation) in self.allocations.range_mut(pages[0]..pages[0] + pages.len()) {
            allocation.is_mapped = false;
        }
        Ok(())
    }

    fn release_if_unmapped(&mut self, driver: &Driver, page: usize) -> Result<(), Error> {
        let Allocation { handle, is_mapped } = self.allocations[&page];
        if !is_mapped {
            // SAFETY: the handle is ours, and is forgotten once it is released.
            unsafe { driver.release(handle) }?;
            self.allocations.remove(&page);
        }
        Ok(())
    }

    fn finish_zeroing(&mut self, driver: &Driver) -> Result<(), Error> {
        if let (true, Some(stream)) = (self.is_zeroing, self.stream) {
            // SAFETY: the stream is ours.
            unsafe { driver.wait_for_stream(stream) }?;
            self.is_zeroing = false;
        }
        Ok(())
    }
}
