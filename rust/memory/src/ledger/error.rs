//! Why the ledger refuses.

use std::path::PathBuf;

/// Why the ledger refuses.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A name or a size makes no sense.
    #[error("{0}")]
    InvalidArgument(String),
    /// The engines' floors add up to more than they may map.
    #[error("{0}")]
    FloorsDoNotFit(String),
    /// A live engine's record is missing, garbled or of another version.
    #[error(
        "cannot tell how much memory another engine holds: its record {path:?} {problem}. \
         A running engine repairs its record at once, so resume or end any that is stopped, \
         and use one version of kvtide for all"
    )]
    Unsure {
        /// Where the record should be.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// The folder is unsafe or out of reach.
    #[error("cannot use the ledger in {path:?}: {source}. KVTIDE_LEDGER_DIR chooses its folder")]
    Folder {
        /// The ledger's folder.
        path: PathBuf,
        /// What went wrong.
        source: std::io::Error,
    },
}
