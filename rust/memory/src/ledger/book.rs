//! One engine's view of the ledger: it writes its own record and reads its neighbours'.

use std::io;
use std::path::Path;
use std::sync::atomic::{Ordering, fence};

use super::Error;
use super::folder::{Folder, failure};
use super::record::Record;
use super::roll::{Presence, Roll, Seat};

/// A read can overlap a neighbour's write, or its leaving.
const READ_ATTEMPTS: usize = 4;

pub struct Book {
    folder: Folder,
    roll: Roll,
    seat: Seat,
    pid: u32,
    is_closed: bool,
}

impl Book {
    pub fn join(path: &Path, record: &Record) -> io::Result<Self> {
        let folder = Folder::create(path)?;
        let mut roll = Roll::default();
        roll.anchor_to(&folder)?;
        let seat = Seat::draw(&record.device);
        let book = Self {
            folder,
            roll,
            seat,
            pid: std::process::id(),
            is_closed: false,
        };
        // In this order, an engine that stops halfway leaves nobody in doubt.
        book.roll.enter(seat, Presence::Arriving)?;
        book.folder.write_record(seat, record)?;
        book.roll.enter(seat, Presence::Seated)?;
        book.sweep()?;
        Ok(book)
    }

    /// Removes the files of dead engines.
    fn sweep(&self) -> io::Result<()> {
        for seat in self.folder.seats()? {
            if seat != self.seat && !self.roll.call(seat.device)?.contains_key(&seat) {
                self.folder.remove(seat);
            }
        }
        Ok(())
    }

    pub fn publish(&mut self, record: &Record) -> Result<(), Error> {
        self.write(record).map_err(failure(&self.folder.path))
    }

    fn write(&mut self, record: &Record) -> io::Result<()> {
        self.check_open()?;
        if !self.folder.is_in_place() {
            let folder = Folder::create(&self.folder.path)?;
            self.roll.anchor_to(&folder)?;
            self.roll.enter(self.seat, Presence::Seated)?;
            self.folder = folder;
        }
        self.folder.write_record(self.seat, record)?;
        // The claim must be visible before the neighbours' claims are read.
        fence(Ordering::SeqCst);
        Ok(())
    }

    /// Publishes unless the ledger says this already.
    pub fn repair(&mut self, record: &Record) -> Result<(), Error> {
        let is_intact = self.folder.is_in_place()
            && self
                .folder
                .read_record(self.seat)
                .is_ok_and(|stored| stored == *record);
        if is_intact {
            Ok(())
        } else {
            self.publish(record)
        }
    }

    pub fn limit(&self) -> Option<u64> {
        self.folder.read_limit(self.seat)
    }

    /// Every other live engine on the device, or an error if one is in doubt.
    pub fn neighbours(&self) -> Result<Vec<Record>, Error> {
        let read = || {
            let present = self
                .check_open()
                .and_then(|()| self.roll.call(self.seat.device));
            (present.map_err(failure(&self.folder.path))?.into_iter())
                .filter(|&(_, presence)| presence == Presence::Seated)
                .map(|(seat, _)| self.folder.read_record(seat))
                .collect::<Result<Vec<_>, _>>()
        };
        (1..READ_ATTEMPTS).fold(read(), |result, _| result.or_else(|_| read()))
    }

    /// A forked child has a copy of the account, and must not speak for its parent.
    fn check_open(&self) -> io::Result<()> {
        if self.is_closed || self.pid != std::process::id() {
            return Err(io::Error::other(
                "the account is closed, or is another process's",
            ));
        }
        Ok(())
    }

    pub fn close(&mut self) {
        if self.check_open().is_ok() {
            self.roll.leave(self.seat);
            self.folder.remove(self.seat);
        }
        self.is_closed = true;
    }
}

impl Drop for Book {
    fn drop(&mut self) {
        self.close();
    }
}
