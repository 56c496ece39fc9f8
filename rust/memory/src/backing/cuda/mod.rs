//! GPU memory, through the driver's virtual memory calls.

mod backing;
mod device;
mod driver;
mod pages;

pub use backing::CudaBacking;
pub use device::CudaDevice;
