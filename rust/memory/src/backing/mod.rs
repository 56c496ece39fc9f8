//! Reserved address space, and the pages behind it.
//!
//! A [`Reservation`] maps and unmaps byte ranges. Its [`Footprint`] counts references to find the
//! pages that must be mapped or unmapped. Its [`Backing`] gets those pages from the operating
//! system or the CUDA driver.

mod cuda;
mod error;
mod footprint;
mod host;
mod interface;
mod ranges;
mod reservation;

pub use cuda::{CudaBacking, CudaDevice};
pub use error::Error;
pub use footprint::Footprint;
pub use host::HostBacking;
pub use interface::Backing;
pub use ranges::{ByteRange, PageRun};
pub use reservation::Reservation;
