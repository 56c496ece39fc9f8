//! Who is alive, kept by the kernel where deleting files cannot erase it.
//!
//! An engine holds an OFD lock on the ledger's folder and on that folder's parent, at an offset
//! that spells its seat. The parent outlasts the folder's deletion. The folder is what containers
//! have in common when it alone is mounted into them. Every format version must keep this layout,
//! since it is how engines of different versions notice each other.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::{fmt, io};

use super::folder::Folder;
use super::record::fnv;
use super::sys;

const NUMBER_BITS: u32 = 29;
const MAX_ANCHORS: usize = 16;

/// One engine's stay on one device. It is random, so that nothing passes to a later engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seat {
    pub device: u64,
    number: u64,
}

impl Seat {
    pub fn draw(device: &str) -> Self {
        // A forked child inherits the keys of `RandomState`.
        let random = RandomState::new().hash_one((std::process::id(), std::time::Instant::now()));
        Self {
            device: fnv(device.as_bytes()),
            number: random >> (64 - NUMBER_BITS),
        }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (device, number) = text.split_once('-')?;
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let seat = Self {
            device: hex(device)?,
            number: hex(number)?,
        };
        (seat.number >> NUMBER_BITS == 0 && seat.to_string() == text).then_some(seat)
    }
}

impl fmt::Display for Seat {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:016x}-{:08x}", self.device, self.number)
    }
}

/// The value is the lock's length.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    /// It holds nothing, and may have no record yet: neither count it nor sweep it away.
    Arriving = 1,
    Seated = 2,
}

struct Anchor {
    directory: File,
    inode: (u64, u64),
    /// Keeps apart the ledgers that have one parent.
    salt: u64,
}

impl Anchor {
    fn device_bytes(&self, device: u64) -> Range<u64> {
        let key = fnv([device, self.salt].map(u64::to_le_bytes).as_flattened()) >> 32;
        key << (NUMBER_BITS + 1)..(key + 1) << (NUMBER_BITS + 1)
    }

    fn seat_bytes(&self, seat: Seat, presence: Presence) -> Range<u64> {
        let start = self.device_bytes(seat.device).start + 2 * seat.number;
        start..start + presence as u64
    }
}

#[derive(Default)]
pub struct Roll {
    anchors: VecDeque<Anchor>,
}

impl Roll {
    /// Earlier folders stay on the roll, for the neighbours that have not yet moved on from them.
    pub fn anchor_to(&mut self, folder: &Folder) -> io::Result<()> {
        let name = folder
            .path
            .file_name()
            .unwrap_or_default()
            .as_encoded_bytes();
        for (path, salt) in [(".", 0), ("..", fnv(name))] {
            let directory = sys::open_in(&folder.handle, path, libc::O_RDONLY)?;
            let inode = directory.metadata().map(|it| (it.dev(), it.ino()))?;
            let known = self.anchors.iter().position(|anchor| anchor.inode == inode);
            let known = known.and_then(|index| self.anchors.remove(index));
            self.anchors.push_front(known.unwrap_or(Anchor {
                directory,
                inode,
                salt,
            }));
        }
        self.anchors.truncate(MAX_ANCHORS);
        Ok(())
    }

    pub fn enter(&self, seat: Seat, presence: Presence) -> io::Result<()> {
        let lock = |it: &Anchor| sys::lock_shared(&it.directory, it.seat_bytes(seat, presence));
        self.anchors.iter().try_for_each(lock)
    }

    /// Closing is not enough, since a forked child may have the descriptors too.
    pub fn leave(&mut self, seat: Seat) {
        for anchor in self.anchors.drain(..) {
            let _ = sys::unlock(&anchor.directory, anchor.seat_bytes(seat, Presence::Seated));
        }
    }

    /// Everyone else on the device.
    pub fn call(&self, device: u64) -> io::Result<BTreeMap<Seat, Presence>> {
        let mut present = BTreeMap::new();
        for anchor in &self.anchors {
            let all = anchor.device_bytes(device);
            let mut unsearched = vec![all.clone()];
            while let Some(bytes) = unsearched.pop() {
                let Some(lock) = sys::find_lock(&anchor.directory, bytes.clone())? else {
                    continue;
                };
                let seat = Seat {
                    device,
                    number: (lock.start - all.start) / 2,
                };
                let presence = present.entry(seat).or_insert(Presence::Arriving);
                if lock.end - lock.start > Presence::Arriving as u64 {
                    *presence = Presence::Seated;
                }
                let sides = [bytes.start..lock.start, lock.end..bytes.end];
                unsearched.extend(sides.into_iter().filter(|side| !side.is_empty()));
            }
        }
        Ok(present)
    }
}
