//! Files that a forked child does not inherit.
//!
//! A file's locks and memory last until every process has closed it. `O_CLOEXEC` covers a child
//! that runs another program, but not one that only forks, as Python's `multiprocessing` does. Such
//! a child would keep a killed engine's share. Linux has no `O_CLOFORK`, so this module keeps the
//! files in a table, which a `pthread_atfork` handler empties in the child.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::{Once, PoisonError, RwLock, RwLockWriteGuard};

use nix::libc::pthread_atfork;

struct Table {
    files: BTreeMap<u64, File>,
    /// The number of files that were ever added, which is the next one's key.
    num_added: u64,
}

static TABLE: RwLock<Table> = RwLock::new(Table {
    files: BTreeMap::new(),
    num_added: 0,
});

thread_local! {
    /// The table's lock, which the forking thread holds so that the child's copy is consistent.
    static LOCKED_FOR_FORK: RefCell<Option<RwLockWriteGuard<'static, Table>>> =
        const { RefCell::new(None) };
}

/// An open file that is closed in a forked child, where every use of it fails.
pub struct CloseOnFork {
    key: u64,
}

impl CloseOnFork {
    /// Calls `open` while no thread can fork.
    pub fn open(open: impl FnOnce() -> io::Result<File>) -> io::Result<Self> {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers only lock, unlock and empty the table, and never unwind.
            unsafe { pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        let mut table = table();
        let key = table.num_added;
        table.files.insert(key, open()?);
        table.num_added += 1;
        Ok(Self { key })
    }

    /// Calls `call` with the file. The call must not use another such file, or fork.
    pub fn with<T>(&self, call: impl FnOnce(&File) -> io::Result<T>) -> io::Result<T> {
        let table = TABLE.read().unwrap_or_else(PoisonError::into_inner);
        match table.files.get(&self.key) {
            Some(file) => call(file),
            None => Err(io::Error::other("the file is the parent process's")),
        }
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        table().files.remove(&self.key);
    }
}

fn table() -> RwLockWriteGuard<'static, Table> {
    TABLE.write().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    LOCKED_FOR_FORK.set(Some(table()));
}

extern "C" fn in_parent() {
    LOCKED_FOR_FORK.take();
}

extern "C" fn in_child() {
    if let Some(mut table) = LOCKED_FOR_FORK.take() {
        table.files.clear();
    }
}
