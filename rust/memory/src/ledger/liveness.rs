//! Liveness locks: the file locks by which members know who is alive.
//!
//! Each member holds a shared open file description (OFD) lock on a byte range that encodes its id.
//! The kernel drops the lock when the process dies, so there is no heartbeat and no timeout. The
//! lock is on two directories, where deleting files cannot erase it:
//!
//! - The ledger's folder, which is all that containers have in common when it alone is mounted.
//! - The folder's parent, which outlasts the folder's deletion.
//!
//! ```text
//! salt   = 0 on the folder, and fnv1a(the folder's name) on its parent
//! key    = the high 32 bits of fnv1a(id.device, salt)
//! start  = key * 2^30 + 2 * id.number
//! length = 1 while the member is joining, and 2 once it has joined
//! ```
//!
//! For example, the device `cpu` has the key `0x5284_99a8` on the folder. So its member number 5
//! locks the two bytes at `0x14a1_266a_0000_000a`.
//!
//! Every format version must keep this layout, since it is how different versions notice each
//! other.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use nix::fcntl::OFlag;

use super::folder::Folder;
use super::format::fnv1a;
use super::member_id::{MemberId, NUMBER_BITS};
use super::sys;
use crate::fork::CloseOnFork;

/// The most directories that stay locked, however often the folder is replaced.
const MAX_DIRECTORIES: usize = 16;

/// How far a member has got with joining. The value is the length of its lock.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// The member has charged nothing, and may have no record yet. It is not counted, and its files
    /// are not removed.
    Joining = 1,
    /// The member has written its record, so a missing record is a fault.
    Joined = 2,
}

/// A directory that carries liveness locks.
struct LockDirectory {
    file: CloseOnFork,
    inode: (u64, u64),
    /// A number that separates the locks of ledgers that have the same parent.
    salt: u64,
}

impl LockDirectory {
    /// Returns the byte range in which all of a device's members lock.
    fn device_bytes(&self, device: u64) -> Range<u64> {
        let key = fnv1a([device, self.salt].map(u64::to_le_bytes).as_flattened()) >> 32;
        key << (NUMBER_BITS + 1)..(key + 1) << (NUMBER_BITS + 1)
    }

    /// Returns the byte range that one member locks.
    fn member_bytes(&self, id: MemberId, phase: Phase) -> Range<u64> {
        let start = self.device_bytes(id.device).start + 2 * id.number;
        start..start + phase as u64
    }
}

/// The directories on which a process takes its own liveness locks and finds those of others.
#[derive(Default)]
pub struct LivenessLocks {
    directories: VecDeque<LockDirectory>,
}

impl LivenessLocks {
    /// Adds the folder and its parent to the directories.
    ///
    /// Earlier folders stay, for the neighbours that have not yet noticed their replacement.
    pub fn add_folder(&mut self, folder: &Folder) -> io::Result<()> {
        let name = folder
            .path
            .file_name()
            .unwrap_or_default()
            .as_encoded_bytes();
        for (path, salt) in [(".", 0), ("..", fnv1a(name))] {
            let file = CloseOnFork::open(|| sys::open_in(&folder.file, path, OFlag::O_RDONLY))?;
            let inode = file
                .with(|it| it.metadata())
                .map(|it| (it.dev(), it.ino()))?;
            let known = self
                .directories
                .iter()
                .position(|directory| directory.inode == inode);
            let known = known.and_then(|index| self.directories.remove(index));
            self.directories
                .push_front(known.unwrap_or(LockDirectory { file, inode, salt }));
        }
        self.directories.truncate(MAX_DIRECTORIES);
        Ok(())
    }

    /// Takes the member's lock on every directory, or extends it to a later phase.
    pub fn lock(&self, id: MemberId, phase: Phase) -> io::Result<()> {
        let lock = |it: &LockDirectory| {
            it.file
                .with(|file| sys::lock_shared(file, it.member_bytes(id, phase)))
        };
        self.directories.iter().try_for_each(lock)
    }

    /// Drops the member's locks. Closing the directories would not, while a child that has yet to
    /// run its program has them open.
    pub fn unlock(&mut self, id: MemberId) {
        for directory in self.directories.drain(..) {
            let bytes = directory.member_bytes(id, Phase::Joined);
            let _ = directory.file.with(|file| sys::unlock(file, bytes));
        }
    }

    /// Lists the live members of a device, except one whose locks were taken through `self`.
    ///
    /// The kernel reports one arbitrary lock in a range, so the search goes on to both sides of
    /// each lock that it finds. For `n` members that is at most `2n + 1` calls on each directory.
    pub fn list_live(&self, device: u64) -> io::Result<BTreeMap<MemberId, Phase>> {
        let mut live = BTreeMap::new();
        for directory in &self.directories {
            let all = directory.device_bytes(device);
            let mut unsearched = vec![all.clone()];
            while let Some(bytes) = unsearched.pop() {
                let Some(lock) = directory
                    .file
                    .with(|file| sys::find_lock(file, bytes.clone()))?
                else {
                    continue;
                };
                let id = MemberId {
                    device,
                    number: (lock.start - all.start) / 2,
                };
                let phase = live.entry(id).or_insert(Phase::Joining);
                if lock.end - lock.start > Phase::Joining as u64 {
                    *phase = Phase::Joined;
                }
                let sides = [bytes.start..lock.start, lock.end..bytes.end];
                unsearched.extend(sides.into_iter().filter(|side| !side.is_empty()));
            }
        }
        Ok(live)
    }
}
