//! The blobs that can be read. A record is a blob of infinite value, which only records displace.

use super::{Tables, first};
use crate::error::{Error, Result};
use crate::format::{Checksum, Place, ShortName, padded};

const MAX_RECORDS: usize = 256;
/// The records together take at most one part in this many of the folder's size.
const RECORDS_SHARE: u64 = 8;

#[derive(Clone, PartialEq)]
pub struct Blob {
    pub length: u64,
    pub checksum: Checksum,
    pub place: Place,
}

impl Tables<'_> {
    pub fn find(&self, name: &ShortName) -> Result<Option<Blob>> {
        let query = "SELECT length, checksum, place FROM blobs WHERE name = ?";
        let row = self.row::<(u64, Checksum, Vec<u8>)>(query, [name], |row| row.try_into())?;
        let Some((length, checksum, place)) = row else {
            return Ok(None);
        };
        let place = Place::decode(&place, self.totals.end)?;
        if place.num_bytes() != padded(length) || length > self.totals.end {
            return Err(Error::damaged_index("a blob does not fit its place"));
        }
        Ok(Some(Blob {
            length,
            checksum,
            place,
        }))
    }

    /// Raises a blob's value to at least this. Returns whether the blob is there.
    pub fn raise_value(&self, name: &ShortName, value: f64) -> Result<bool> {
        let old: Option<f64> = self.row("SELECT value FROM blobs WHERE name = ?", [name], first)?;
        if old.is_some_and(|old| old < value) {
            self.change_one("UPDATE blobs SET value = ? WHERE name = ?", (value, name))?;
        }
        Ok(old.is_some())
    }

    /// Adds a block, unless another writer was faster.
    pub(super) fn add_block(&mut self, name: &ShortName, value: f64, blob: &Blob) -> Result<()> {
        match self.raise_value(name, value)? {
            true => self.release(&blob.place),
            false => self.insert(name, value, blob),
        }
    }

    /// Adds or replaces a record, and drops the oldest ones that are over the records' share.
    pub(super) fn add_record(&mut self, name: &ShortName, blob: &Blob) -> Result<()> {
        self.remove(name)?;
        self.insert(name, f64::INFINITY, blob)?;
        self.execute("INSERT OR REPLACE INTO records (name) VALUES (?)", [name])?;
        let newest_first = self.rows("SELECT name FROM records ORDER BY number DESC", first)?;
        let mut num_bytes = 0;
        for (num_newer, name) in newest_first.iter().enumerate() {
            num_bytes += self.find(name)?.map_or(0, |blob| blob.place.num_bytes());
            if num_newer >= MAX_RECORDS || num_bytes > self.totals.size / RECORDS_SHARE {
                self.remove(name)?;
                self.execute("DELETE FROM records WHERE name = ?", [name])?;
            }
        }
        Ok(())
    }

    fn insert(&mut self, name: &ShortName, value: f64, blob: &Blob) -> Result<()> {
        let row = (name, value, blob.length, blob.checksum, blob.place.encode());
        self.execute("INSERT INTO blobs VALUES (?, ?, ?, ?, ?)", row)?;
        self.totals.num_blobs = self.totals.num_blobs.saturating_add(1);
        Ok(())
    }

    /// Removes a blob and frees its place. Returns whether it was there.
    pub fn remove(&mut self, name: &ShortName) -> Result<bool> {
        let Some(blob) = self.find(name)? else {
            return Ok(false);
        };
        self.change_one("DELETE FROM blobs WHERE name = ?", [name])?;
        self.totals.num_blobs = self.totals.num_blobs.saturating_sub(1);
        self.release(&blob.place).map(|()| true)
    }

    pub(super) fn least_valued(&self) -> Result<Option<(ShortName, f64)>> {
        let query = "SELECT name, value FROM blobs ORDER BY value LIMIT 1";
        self.row(query, [], |row| row.try_into())
    }

    /// Evicts the least valued blob, if it is worth less than this. Returns whether it was.
    pub(super) fn evict_below(&mut self, value: f64) -> Result<bool> {
        self.totals.is_full = true;
        let Some((name, _)) = self.least_valued()?.filter(|&(_, lowest)| lowest < value) else {
            return Ok(false);
        };
        if !self.remove(&name)? {
            return Err(Error::damaged_index("a value has no blob"));
        }
        self.num_evicted += 1;
        Ok(true)
    }

    pub(super) fn remove_blobs_past(&mut self, end: u64) -> Result<()> {
        // The table is read in batches, so that the memory does not grow with it.
        let query = "SELECT name, place FROM blobs WHERE name > ? ORDER BY name LIMIT 4096";
        let mut last = Vec::new();
        loop {
            let batch: Vec<(ShortName, Vec<u8>)> = (self.sql.prepare_cached(query)?)
                .query_map([&last], |row| row.try_into())?
                .collect::<rusqlite::Result<_>>()?;
            for (name, place) in &batch {
                if Place::decode(place, self.totals.end)?.reaches_past(end) {
                    self.remove(name)?;
                }
            }
            match batch.last() {
                None => return Ok(()),
                Some((name, _)) if name[..] > last[..] => last = name.to_vec(),
                Some(_) => return Err(Error::damaged_index("a row is out of order")),
            }
        }
    }
}
