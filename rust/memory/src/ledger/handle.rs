//! A member's access to the ledger's files: it writes its own record and reads its neighbours'.

use std::io;
use std::path::Path;
use std::sync::atomic::{Ordering, fence};

use super::error::Error;
use super::folder::Folder;
use super::liveness::{LivenessLocks, Phase};
use super::member_id::MemberId;
use super::record::Record;

/// The number of tries to read the records, since a read can overlap a neighbour's write or exit.
const READ_ATTEMPTS: usize = 4;

/// A member's open folder and liveness locks. Dropping it leaves the ledger.
pub struct LedgerHandle {
    folder: Folder,
    liveness: LivenessLocks,
    id: MemberId,
    pid: u32,
    is_closed: bool,
}

impl LedgerHandle {
    /// Joins the ledger at `path` under a new id, and writes the first record.
    pub fn join(path: &Path, record: &Record) -> io::Result<Self> {
        let folder = Folder::create(path)?;
        let mut liveness = LivenessLocks::default();
        liveness.add_folder(&folder)?;
        let id = MemberId::random(&record.device);
        let handle = Self {
            folder,
            liveness,
            id,
            pid: std::process::id(),
            is_closed: false,
        };
        // The record is written between the two phases. So a process that is stopped halfway never
        // appears as a joined member with no record, which would block its neighbours.
        handle.liveness.lock(id, Phase::Joining)?;
        handle.folder.write_record(id, record)?;
        handle.liveness.lock(id, Phase::Joined)?;
        handle.remove_dead_members()?;
        Ok(handle)
    }

    /// Removes the files of members that hold no liveness lock.
    fn remove_dead_members(&self) -> io::Result<()> {
        for id in self.folder.member_ids()? {
            if id != self.id && !self.liveness.list_live(id.device)?.contains_key(&id) {
                self.folder.remove(id);
            }
        }
        Ok(())
    }

    /// Writes the member's record. If the folder was deleted or replaced, it moves to a new one.
    pub fn publish(&mut self, record: &Record) -> Result<(), Error> {
        self.write(record).map_err(Error::folder(&self.folder.path))
    }

    fn write(&mut self, record: &Record) -> io::Result<()> {
        self.check_open()?;
        if !self.folder.is_in_place() {
            let folder = Folder::create(&self.folder.path)?;
            self.liveness.add_folder(&folder)?;
            self.liveness.lock(self.id, Phase::Joined)?;
            self.folder = folder;
        }
        self.folder.write_record(self.id, record)?;
        // A pending charge must be visible before the neighbours' records are read.
        fence(Ordering::SeqCst);
        Ok(())
    }

    /// Publishes the record, unless its file is intact and up to date.
    pub fn repair(&mut self, record: &Record) -> Result<(), Error> {
        let is_intact = self.folder.is_in_place()
            && self
                .folder
                .read_record(self.id)
                .is_ok_and(|stored| stored == *record);
        if is_intact {
            Ok(())
        } else {
            self.publish(record)
        }
    }

    pub fn id(&self) -> MemberId {
        self.id
    }

    pub fn folder(&self) -> &Folder {
        &self.folder
    }

    /// Reads the record of every live neighbour, and fails if any is unreadable.
    pub fn neighbours(&self) -> Result<Vec<(MemberId, Record)>, Error> {
        let read = || {
            let live = self
                .check_open()
                .and_then(|()| self.liveness.list_live(self.id.device));
            (live.map_err(Error::folder(&self.folder.path))?.into_iter())
                .filter(|&(_, phase)| phase == Phase::Joined)
                .map(|(id, _)| Ok((id, self.folder.read_record(id)?)))
                .collect::<Result<Vec<_>, _>>()
        };
        (1..READ_ATTEMPTS).fold(read(), |result, _| result.or_else(|_| read()))
    }

    pub fn is_open(&self) -> bool {
        !self.is_closed
    }

    /// Fails once the handle is closed, and in a forked child, which must not write for its parent.
    fn check_open(&self) -> io::Result<()> {
        if self.is_closed || self.pid != std::process::id() {
            return Err(io::Error::other(
                "the account is closed, or is another process's",
            ));
        }
        Ok(())
    }

    /// Drops the liveness locks and removes the member's files.
    pub fn close(&mut self) {
        if self.check_open().is_ok() {
            self.liveness.unlock(self.id);
            self.folder.remove(self.id);
        }
        self.is_closed = true;
    }
}

impl Drop for LedgerHandle {
    fn drop(&mut self) {
        self.close();
    }
}
