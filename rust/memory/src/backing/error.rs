//! The errors of reservations and their backings.

use std::io;

use super::ranges::ByteRange;

/// An error from a reservation or its backing.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The device has no memory left, or the process has no mappings left. The caller can carry on.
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
        /// The error that the call returned.
        source: io::Error,
    },
    /// The CUDA driver refused.
    #[error("{call} failed with {name} ({code})")]
    Driver {
        /// The driver call.
        call: &'static str,
        /// The `CUresult` that the call returned.
        code: i32,
        /// The driver's name for that code.
        name: String,
    },
}
