//! The free runs of the data file. Neighbours are always joined.

use std::ops::Range;

use rusqlite::Params;

use super::Tables;
use crate::error::{Error, Result};
use crate::format::{Place, checked_run};

impl Tables<'_> {
    /// Takes the bytes from the shortest run that has them all.
    pub(super) fn take_whole(&mut self, num_bytes: u64) -> Result<Option<Place>> {
        let query = "SELECT start, length FROM free WHERE length >= ? ORDER BY length LIMIT 1";
        match self.free_run(query, [num_bytes])? {
            None => Ok(None),
            Some(run) if run.end - run.start < num_bytes => Err(miscounted()),
            Some(run) => Ok(Some(Place(vec![self.take_from(run, num_bytes)?]))),
        }
    }

    /// Takes the bytes from the longest runs, which together have them.
    pub(super) fn take_pieces(&mut self, num_bytes: u64) -> Result<Place> {
        let query = "SELECT start, length FROM free ORDER BY length DESC LIMIT 1";
        let (mut place, mut missing) = (Place::default(), num_bytes);
        while missing > 0 {
            let run = self.free_run(query, [])?.ok_or_else(miscounted)?;
            let length = missing.min(run.end - run.start);
            place.0.push(self.take_from(run, length)?);
            missing -= length;
        }
        Ok(place)
    }

    pub(super) fn release(&mut self, place: &Place) -> Result<()> {
        for run in &place.0 {
            let mut joined = run.clone();
            if let Some(before) = self.last_free_before(run.end)? {
                if before.end > run.start {
                    return Err(Error::damaged_index("a place is both taken and free"));
                }
                if before.end == run.start {
                    self.delete_free(&before)?;
                    joined.start = before.start;
                }
            }
            let query = "SELECT start, length FROM free WHERE start = ?";
            if let Some(after) = self.free_run(query, [run.end])? {
                self.delete_free(&after)?;
                joined.end = after.end;
            }
            self.insert_free(joined)?;
        }
        Ok(())
    }

    /// Moves the data file's end back to `end`. All that lies past it is free.
    pub(super) fn remove_free_past(&mut self, end: u64) -> Result<()> {
        let last = self.last_free_before(self.totals.end)?;
        let last = last.filter(|run| run.start <= end && run.end == self.totals.end);
        let last = last.ok_or_else(miscounted)?;
        self.delete_free(&last)?;
        self.totals.end = end;
        self.insert_free(last.start..end)
    }

    fn take_from(&mut self, run: Range<u64>, num_bytes: u64) -> Result<Range<u64>> {
        self.delete_free(&run)?;
        self.insert_free(run.start + num_bytes..run.end)?;
        Ok(run.start..run.start + num_bytes)
    }

    fn last_free_before(&self, end: u64) -> Result<Option<Range<u64>>> {
        let query = "SELECT start, length FROM free WHERE start < ? ORDER BY start DESC LIMIT 1";
        self.free_run(query, [end])
    }

    fn free_run(&self, query: &str, parameters: impl Params) -> Result<Option<Range<u64>>> {
        let row = self.row::<(u64, u64)>(query, parameters, |row| row.try_into())?;
        let run = row.map(|(start, length)| checked_run(start..start + length, self.totals.end));
        run.transpose()
    }

    fn insert_free(&mut self, run: Range<u64>) -> Result<()> {
        if run.is_empty() {
            return Ok(());
        }
        let length = run.end - run.start;
        self.execute("INSERT INTO free VALUES (?, ?)", [run.start, length])?;
        let free_bytes = self.totals.free_bytes.checked_add(length);
        let free_bytes = free_bytes.filter(|&bytes| bytes <= self.totals.end);
        self.totals.free_bytes = free_bytes.ok_or_else(miscounted)?;
        Ok(())
    }

    fn delete_free(&mut self, run: &Range<u64>) -> Result<()> {
        self.change_one("DELETE FROM free WHERE start = ?", [run.start])?;
        let free_bytes = self.totals.free_bytes.checked_sub(run.end - run.start);
        self.totals.free_bytes = free_bytes.ok_or_else(miscounted)?;
        Ok(())
    }
}

fn miscounted() -> Error {
    Error::damaged_index("its free space does not add up")
}
