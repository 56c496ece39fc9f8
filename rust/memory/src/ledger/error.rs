//! The ledger's errors.

use std::io;
use std::path::{Path, PathBuf};

/// An error from a call to the ledger.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A name or a size is invalid.
    #[error("{0}")]
    InvalidArgument(String),
    /// The members' minimums add up to more than their pool or device has.
    #[error("{0}")]
    MinimumsDoNotFit(String),
    /// A live member's record is missing, garbled or of another version.
    #[error(
        "cannot tell how much memory another engine holds: its record {path:?} {problem}. \
         A running engine repairs its record at once, so resume or end any that is stopped, \
         and use one version of kvtide for all"
    )]
    UnreadableRecord {
        /// The path of the record.
        path: PathBuf,
        /// The fault, as the end of a sentence: "is missing".
        problem: String,
    },
    /// The folder is unsafe or out of reach.
    #[error("cannot use the ledger in {path:?}: {source}. KVTIDE_LEDGER_DIR chooses its folder")]
    Folder {
        /// The ledger's folder.
        path: PathBuf,
        /// The underlying error.
        source: io::Error,
    },
}

impl Error {
    /// Returns a function for `map_err` that attributes an I/O error to the folder at `path`.
    pub(super) fn folder(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Folder {
            path: path.to_owned(),
            source,
        }
    }
}
