//! What an operator does to a folder, beside any engines that use it.

use std::path::Path;
use std::time::Duration;

use crate::error::Result;
use crate::files::empty;
use crate::folder::{Folder, normalize};
use crate::format::{DATA, INDEX, JOURNAL};
use crate::index::{Index, Usage};
use crate::timeout::within;

const STATUS_TIMEOUT: Duration = Duration::from_secs(10);
/// A file system can take many seconds to free terabytes.
const CLEAR_TIMEOUT: Duration = Duration::from_secs(120);

/// Returns a folder's figures, or `None` if it has no index. It creates nothing.
pub fn status(path: &Path) -> Result<Option<Usage>> {
    let path = normalize(path)?;
    within(STATUS_TIMEOUT, move || {
        let folder = Folder::lock(&path)?;
        folder.check_version()?;
        folder.find(JOURNAL)?;
        if folder.find(INDEX)?.is_none() {
            return Ok(None);
        }
        let mut index = Index::open(&path.join(INDEX))?;
        if index.is_blank()? {
            return Ok(None);
        }
        index.transact(|tables| tables.usage()).map(Some)
    })
}

/// Drops a folder's blocks and records, and gives their room back to the file system. Returns
/// whether it had any of kvtide's files.
pub fn clear(path: &Path) -> Result<bool> {
    let path = normalize(path)?;
    within(CLEAR_TIMEOUT, move || {
        let folder = Folder::lock(&path)?;
        folder.check_version()?;
        let had_files = folder.find(INDEX)?.or(folder.find(DATA)?).is_some();
        empty(&folder).map(|()| had_files)
    })
}
