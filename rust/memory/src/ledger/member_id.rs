//! The id that names a member's files and places its liveness locks.

use std::fmt;
use std::hash::{BuildHasher, RandomState};

use super::format::fnv1a;

/// The width of the random part of an id.
pub const NUMBER_BITS: u32 = 29;

/// A member's id, written as `f5a8fa190cb314c9-00000005`.
///
/// The number is random, so that a later member does not inherit a dead one's record or limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MemberId {
    /// The FNV-1a hash of the device's name.
    pub device: u64,
    /// A random number of [`NUMBER_BITS`] bits.
    pub number: u64,
}

impl MemberId {
    /// Draws a new id on `device`.
    pub fn random(device: &str) -> Self {
        // The process id and the time are mixed in, since a forked child inherits the keys of
        // `RandomState`.
        let random = RandomState::new().hash_one((std::process::id(), std::time::Instant::now()));
        Self {
            device: fnv1a(device.as_bytes()),
            number: random >> (64 - NUMBER_BITS),
        }
    }

    /// Parses an id, in exactly the form that `Display` writes.
    pub fn parse(text: &str) -> Option<Self> {
        let (device, number) = text.split_once('-')?;
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let id = Self {
            device: hex(device)?,
            number: hex(number)?,
        };
        (id.number >> NUMBER_BITS == 0 && id.to_string() == text).then_some(id)
    }
}

impl fmt::Display for MemberId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:016x}-{:08x}", self.device, self.number)
    }
}
