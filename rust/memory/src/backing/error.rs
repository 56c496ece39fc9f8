//! What can go wrong with a reservation.

use std::io;

use super::ByteRange;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The device has no memory left, or the process no mappings. An ordinary miss.
    #[error("{call} ran out of memory")]
    OutOfMemory {
        /// The system or driver call.
        call: &'static str,
    },
    /// A size or a range is out of bounds.
    #[error("{0}")]
    InvalidArgument(String),
    /// A range was to be unmapped more often than it was mapped.
    #[error("the {} bytes at offset {} are not a mapped range", .0.length, .0.offset)]
    NotMapped(ByteRange),
    /// There is no driver, or it cannot do virtual memory on this device.
    #[error("CUDA's virtual memory is not available: {0}")]
    Unavailable(String),
    /// The operating system refused.
    #[error("{call} failed: {source}")]
    System {
        /// The system call.
        call: &'static str,
        /// Its `errno`.
        source: io::Error,
    },
    /// The CUDA driver refused.
    #[error("{call} failed with {name} ({code})")]
    Driver {
        /// The driver call.
        call: &'static str,
        /// Its `CUresult`.
        code: i32,
        /// The driver's name for that code.
        name: String,
    },
}
