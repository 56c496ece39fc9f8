use std::io::{self, ErrorKind};
use std::time::Duration;

use rusqlite::ErrorCode;

/// What can go wrong. A running store returns only `InvalidArgument`, and logs the others.
///
/// The other messages complete "The disk tier in PATH".
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The caller made a mistake, and the call changed nothing.
    #[error("{0}")]
    InvalidArgument(String),
    /// The path is not a folder that kvtide may use.
    #[error("is refused: {0}")]
    Refused(String),
    /// The folder has files of this other version of the format.
    #[error(
        "has version {0} of the format, which this kvtide does not know and leaves alone. Use \
         another folder, or delete its files once no engine uses them"
    )]
    UnknownVersion(u32),
    /// The file system has less room than the folder's size.
    #[error("cannot grow to its size, since its file system is full")]
    Full,
    /// A read or write failed.
    #[error("cannot be read or written: {0}")]
    Io(String),
    /// The index contradicts itself.
    #[error("has a damaged index ({0}), so its blocks are lost")]
    DamagedIndex(String),
    /// The data file is not what was written.
    #[error("has lost blocks, since {0}")]
    DamagedData(&'static str),
    /// The disk is slow or hung, or a stopped process has the folder's lock.
    #[error("has not answered within {0:?}")]
    TimedOut(Duration),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn damaged_index(problem: &str) -> Self {
        Self::DamagedIndex(problem.into())
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                Self::Full
            }
            _ => Self::Io(error.to_string()),
        }
    }
}

impl From<nix::Error> for Error {
    fn from(errno: nix::Error) -> Self {
        io::Error::from(errno).into()
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        use ErrorCode::{CannotOpen, DiskFull, OutOfMemory, PermissionDenied, SystemIoFailure};
        match error.sqlite_error_code() {
            Some(DiskFull) => Self::Full,
            Some(CannotOpen | OutOfMemory | PermissionDenied | SystemIoFailure) => {
                Self::Io(error.to_string())
            }
            // A flipped bit can pass for a missing column, a wrong type or a read-only file. The
            // message can then quote the file, so it is escaped.
            _ => Self::DamagedIndex(error.to_string().escape_debug().take(200).collect()),
        }
    }
}
