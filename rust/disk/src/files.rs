//! A process's hold on the folder's files, which others can delete, cut or damage at any time.
//!
//! Each visit to the index first checks that the names still lead to the open files, and that the
//! index and the data file agree. So whoever comes next repairs the folder.

use std::path::PathBuf;
use std::sync::Arc;

use crate::data::Data;
use crate::error::{Error, Result};
use crate::faults::Faults;
use crate::folder::Folder;
use crate::format::{DATA, INDEX, JOURNAL, Limits, PAGE};
use crate::index::{Index, Tables};

pub struct Files {
    path: PathBuf,
    /// The folder's size as last seen, which a new index is given.
    size: u64,
    /// Whether this process has yet to give the folder its own size.
    must_resize: bool,
    open: Option<Open>,
}

struct Open {
    index: Index,
    data: Arc<Data>,
    inodes: [Option<(u64, u64)>; 2],
}

impl Files {
    pub fn new(path: PathBuf, size: u64) -> Self {
        Self {
            path,
            size,
            must_resize: true,
            open: None,
        }
    }

    /// Makes a call in a transaction. If the index proves damaged, the folder is emptied and the
    /// call is made again.
    pub fn visit<T>(
        &mut self,
        faults: &Faults,
        call: impl Fn(&mut Tables, &Arc<Data>) -> Result<T>,
    ) -> Result<T> {
        let folder = Folder::create_and_lock(&self.path)?;
        let result = match self.attempt(&folder, faults, &call) {
            Err(fault @ Error::DamagedIndex(_)) => {
                faults.report(&fault);
                self.open = None;
                empty(&folder).and_then(|()| self.attempt(&folder, faults, &call))
            }
            result => result,
        };
        // A connection that could not roll back must not go on without the lock.
        result.inspect_err(|_| self.open = None)
    }

    fn attempt<T>(
        &mut self,
        folder: &Folder,
        faults: &Faults,
        call: impl Fn(&mut Tables, &Arc<Data>) -> Result<T>,
    ) -> Result<T> {
        if self.must_resize {
            self.resize(folder, faults)?;
            self.must_resize = false;
        }
        let (Open { index, data, .. }, length) = self.reopen(folder, faults)?;
        let (result, size) = index.transact(|tables| {
            if length < tables.totals.end {
                faults.report(&Error::DamagedData(
                    "its data file was cut short or deleted",
                ));
                tables.cut(length / PAGE * PAGE)?;
            }
            // The folder has shrunk, and a write that began before that can lengthen the file.
            if length > tables.limits().data {
                data.set_length(tables.totals.end)?;
            }
            Ok((call(tables, data)?, tables.totals.size))
        })?;
        self.size = size;
        Ok(result)
    }

    /// Gives the folder this process's size. A smaller one drops what lies past its end.
    fn resize(&mut self, folder: &Folder, faults: &Faults) -> Result<()> {
        let (size, limits) = (self.size, Limits::of(self.size));
        let (Open { index, .. }, _) = self.reopen(folder, faults)?;
        let index_fits = folder
            .find(INDEX)?
            .is_none_or(|entry| entry.length <= limits.index);
        let old_size = index.transact(|tables| {
            let old_size = tables.totals.size;
            if index_fits && size != old_size {
                if tables.totals.end > limits.data {
                    tables.cut(limits.data)?;
                }
                tables.totals.size = size;
                tables.totals.is_full &= size < old_size;
            }
            Ok(old_size)
        })?;
        if size != old_size {
            faults.report_resize(old_size, size);
        }
        // SQLite can shorten a database only by way of a copy, for which there is no room.
        if index_fits { Ok(()) } else { empty(folder) }
    }

    /// Returns the files that the names now lead to, and the data file's length.
    fn reopen(&mut self, folder: &Folder, faults: &Faults) -> Result<(&mut Open, u64)> {
        let find = || Ok::<_, Error>([folder.find(INDEX)?, folder.find(DATA)?]);
        if self.open.is_none() {
            folder.check_version()?;
        }
        folder.find(JOURNAL)?;
        let entries = find()?;
        let inodes = entries.map(|entry| entry.map(|entry| entry.inode));
        let mut length = entries[1].map_or(0, |data| data.length);
        let open = match self.open.take().filter(|open| open.inodes == inodes) {
            Some(open) => open,
            None => {
                folder.check_version()?;
                let data = Arc::new(Data::new(folder.open(DATA)?));
                // SQLite would create the file readable by all.
                folder.open(INDEX)?;
                let mut index = Index::open(&folder.path.join(INDEX))?;
                if index.is_blank()? {
                    if length > 0 {
                        faults.report(&Error::damaged_index("it is missing or empty"));
                        data.set_length(0)?;
                        length = 0;
                    }
                    index.create_tables(self.size)?;
                }
                let inodes = find()?.map(|entry| entry.map(|entry| entry.inode));
                Open {
                    index,
                    data,
                    inodes,
                }
            }
        };
        Ok((self.open.insert(open), length))
    }
}

/// Drops all that the folder holds. Its users notice at their next visit.
pub fn empty(folder: &Folder) -> Result<()> {
    folder.remove(INDEX)?;
    folder.remove(JOURNAL)?;
    // Deleting the data file would free nothing while an idle process has it open.
    if folder.find(DATA)?.is_some() {
        folder.open(DATA)?.set_len(0)?;
    }
    Ok(())
}
