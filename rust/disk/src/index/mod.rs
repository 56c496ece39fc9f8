//! The index: an SQLite database of where each blob lies, what it is worth, and what is free.
//!
//! It is used only under the folder's lock, so SQLite takes no locks of its own. It maps no memory,
//! since a mapped file that is cut short kills its process. Its rollback journal undoes the work of
//! a killed process. Nothing is synced, so a power failure can damage it, and then it is replaced.
//!
//! Every page of the data file is in exactly one of the tables `blobs`, `reservations` and `free`.

mod blobs;
mod free;
mod reservations;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rusqlite::{Connection, OpenFlags, OptionalExtension, Params, Row};

pub use blobs::Blob;
pub use reservations::{Answer, Refusal, Wish};

use crate::error::{Error, Result};
use crate::format::{Limits, PAGE, Totals};

const READ_VERSION_OFFSET: u64 = 19;

const SETTINGS: &str = "
    PRAGMA page_size = 4096;
    PRAGMA cache_size = -4096;
    PRAGMA journal_mode = PERSIST;
    PRAGMA journal_size_limit = 262144;
    PRAGMA synchronous = OFF;
    PRAGMA temp_store = MEMORY;
    PRAGMA cell_size_check = ON;
    PRAGMA trusted_schema = OFF;
";

const SCHEMA: &str = "
    CREATE TABLE totals (fields BLOB);
    CREATE TABLE blobs (
        name BLOB PRIMARY KEY, value REAL, length INTEGER, checksum BLOB, place BLOB
    ) WITHOUT ROWID;
    CREATE INDEX blobs_by_value ON blobs (value);
    CREATE TABLE records (number INTEGER PRIMARY KEY, name BLOB UNIQUE);
    CREATE TABLE reservations (id INTEGER PRIMARY KEY, made_at INTEGER, place BLOB);
    CREATE TABLE free (start INTEGER PRIMARY KEY, length INTEGER);
    CREATE INDEX free_by_length ON free (length);
";

/// The figures of a whole folder.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// What the folder's files may take together.
    pub size: u64,
    /// The part of the size that is for blobs.
    pub capacity: u64,
    /// The bytes of the blobs, with those that are being written.
    pub used_bytes: u64,
    /// The number of blocks and records.
    pub num_blobs: u64,
    /// What all processes have written since the folder was last empty.
    pub written_bytes: u64,
    /// Whether a new blob must take the place of others.
    pub is_full: bool,
    /// The value of the block that would be evicted next.
    pub lowest_value: Option<f64>,
}

pub struct Index {
    sql: Connection,
    /// The size for which SQLite has been given the index's greatest length.
    limited_for: u64,
}

impl Index {
    pub fn open(path: &Path) -> Result<Self> {
        // SQLite fails to open a file whose header asks for a write-ahead log, with the error that
        // it also has for too many open files. That one is no reason to replace the index.
        let mut read_version = [0];
        File::open(path)?.read_at(&mut read_version, READ_VERSION_OFFSET)?;
        if read_version[0] > 1 {
            return Err(Error::damaged_index("its header is wrong"));
        }
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let sql = Connection::open_with_flags_and_vfs(path, flags, c"unix-none")?;
        sql.execute_batch(SETTINGS)?;
        sql.set_prepared_statement_cache_capacity(32);
        Ok(Self {
            sql,
            limited_for: 0,
        })
    }

    pub fn is_blank(&self) -> Result<bool> {
        let query = "SELECT count(*) = 0 FROM sqlite_schema";
        Ok(self.sql.query_row(query, [], |row| row.get(0))?)
    }

    pub fn create_tables(&mut self, size: u64) -> Result<()> {
        let sql = self.sql.transaction()?;
        sql.execute_batch(SCHEMA)?;
        let totals = Totals {
            size,
            ..Totals::default()
        };
        sql.execute("INSERT INTO totals VALUES (?)", [totals.encode()])?;
        Ok(sql.commit()?)
    }

    /// Makes all of a call's changes or none. One that changes nothing writes nothing.
    pub fn transact<T>(&mut self, call: impl FnOnce(&mut Tables) -> Result<T>) -> Result<T> {
        let sql = self.sql.transaction()?;
        let mut tables = Tables {
            sql: &sql,
            totals: Totals::default(),
            num_evicted: 0,
        };
        let fields: Option<Vec<u8>> = tables.row("SELECT fields FROM totals", [], first)?;
        let before = Totals::decode(&fields.unwrap_or_default())?;
        tables.totals = before;
        if self.limited_for != before.size {
            sql.pragma_update(None, "max_page_count", tables.limits().index / PAGE)?;
            self.limited_for = before.size;
        }
        let result = call(&mut tables)?;
        if tables.totals != before {
            tables.execute("UPDATE totals SET fields = ?", [tables.totals.encode()])?;
        }
        sql.commit()?;
        Ok(result)
    }
}

/// The index during a transaction.
pub struct Tables<'a> {
    sql: &'a Connection,
    pub totals: Totals,
    /// The blobs that this transaction has evicted.
    pub num_evicted: u64,
}

impl Tables<'_> {
    pub fn limits(&self) -> Limits {
        Limits::of(self.totals.size)
    }

    pub fn usage(&self) -> Result<Usage> {
        let lowest_value = self.least_valued()?.map(|(_, value)| value);
        Ok(Usage {
            size: self.totals.size,
            capacity: self.limits().data,
            used_bytes: self.totals.end - self.totals.free_bytes,
            num_blobs: self.totals.num_blobs,
            written_bytes: self.totals.written_bytes,
            is_full: self.totals.is_full,
            lowest_value: lowest_value.filter(|value| value.is_finite()),
        })
    }

    /// Drops all that lies past `end` in the data file.
    pub fn cut(&mut self, end: u64) -> Result<()> {
        self.remove_blobs_past(end)?;
        self.cancel_reservations(|_, place| place.reaches_past(end))?;
        self.remove_free_past(end)
    }

    /// Whether the index is so near its greatest length that new rows must replace old ones.
    fn is_crowded(&self) -> Result<bool> {
        let count = |pragma| {
            self.row::<u64>(pragma, [], first)
                .map(Option::unwrap_or_default)
        };
        let in_use = count("PRAGMA page_count")?.saturating_sub(count("PRAGMA freelist_count")?);
        Ok(in_use * PAGE > self.limits().index / 4 * 3)
    }

    fn execute(&self, statement: &str, parameters: impl Params) -> Result<usize> {
        Ok(self.sql.prepare_cached(statement)?.execute(parameters)?)
    }

    /// Runs a statement that must change one row.
    fn change_one(&self, statement: &str, parameters: impl Params) -> Result<()> {
        match self.execute(statement, parameters)? {
            1 => Ok(()),
            _ => Err(Error::damaged_index("a row is out of order")),
        }
    }

    fn row<T>(
        &self,
        query: &str,
        parameters: impl Params,
        read: impl FnOnce(&Row) -> rusqlite::Result<T>,
    ) -> Result<Option<T>> {
        let mut statement = self.sql.prepare_cached(query)?;
        Ok(statement.query_row(parameters, read).optional()?)
    }

    fn rows<T>(&self, query: &str, read: impl Fn(&Row) -> rusqlite::Result<T>) -> Result<Vec<T>> {
        let mut statement = self.sql.prepare_cached(query)?;
        let rows = statement.query_map([], read)?;
        Ok(rows.collect::<rusqlite::Result<_>>()?)
    }
}

fn first<T: rusqlite::types::FromSql>(row: &Row) -> rusqlite::Result<T> {
    row.get(0)
}
