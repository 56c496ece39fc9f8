//! A GPU, and its primary context, which is the one that torch uses.

use std::ffi::{OsStr, c_int};

use super::driver::{
    ATTRIBUTE_VIRTUAL_MEMORY_SUPPORTED, Driver, GRANULARITY_MINIMUM, Opaque, Properties,
};
use crate::backing::error::Error;

/// A GPU that has virtual memory. Opening one creates no context, so it takes no GPU memory.
#[derive(Clone)]
pub struct CudaDevice {
    pub(super) driver: Driver,
    pub(super) id: c_int,
    page_size: usize,
}

impl CudaDevice {
    /// Opens the device that torch calls `cuda:ordinal`.
    pub fn open(ordinal: i32) -> Result<Self, Error> {
        // SAFETY: that is the driver's name.
        unsafe { Self::open_with("libcuda.so.1".as_ref(), ordinal) }
    }

    /// Opens a device through the driver at `library`.
    ///
    /// # Safety
    /// The library, if there is one, must implement CUDA's driver API.
    pub unsafe fn open_with(library: &OsStr, ordinal: i32) -> Result<Self, Error> {
        // SAFETY: the caller vouches for the library.
        let driver = unsafe { Driver::load(library) }
            .map_err(|error| Error::Unavailable(error.to_string()))?;
        let (mut id, mut is_supported, mut page_size) = (0, 0, 0);
        // SAFETY: these only answer questions.
        unsafe {
            driver.init(0)?;
            driver.device(&mut id, ordinal)?;
            driver.attribute(&mut is_supported, ATTRIBUTE_VIRTUAL_MEMORY_SUPPORTED, id)?;
            if is_supported == 0 {
                let reason = format!("device {ordinal} does not support it");
                return Err(Error::Unavailable(reason));
            }
            let properties = Properties::private_to(id);
            driver.granularity(&mut page_size, &properties, GRANULARITY_MINIMUM)?;
        }
        Ok(Self {
            driver,
            id,
            page_size,
        })
    }

    /// Returns the size of the driver's smallest allocation.
    pub fn page_size(&self) -> usize {
        self.page_size
    }
}

/// A reference to a device's primary context.
pub struct Context {
    device: CudaDevice,
    context: Opaque,
}

impl Context {
    pub fn retain(device: &CudaDevice) -> Result<Self, Error> {
        let mut context = Opaque::default();
        // SAFETY: the driver gave us this device.
        unsafe { device.driver.retain_context(&mut context, device.id) }?;
        let device = device.clone();
        Ok(Self { device, context })
    }

    /// Runs `calls` in this context, and leaves the thread in the one that it was in.
    pub fn run(&self, calls: impl FnOnce(&Driver) -> Result<(), Error>) -> Result<(), Error> {
        let driver = &self.device.driver;
        // SAFETY: we hold a reference to the context.
        unsafe { driver.push_context(self.context) }?;
        let outcome = calls(driver);
        // SAFETY: this pops what we pushed.
        outcome.and(unsafe { driver.pop_context(&mut Opaque::default()) })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this drops the reference that `retain` took.
        let _ = unsafe { self.device.driver.release_context(self.device.id) };
    }
}
