//! A table of fixed size from a prefix's hash to its latest visit. It forgets the oldest first.

use crate::BlockHash;

/// One cache line of them is searched for each hash.
const WAYS: usize = 8;

/// The low bits of a visit's number, which tell apart far more visits than are remembered.
pub type Serial = u32;

/// Nonzero, and the same in every run.
pub fn fingerprint(hash: &BlockHash) -> u64 {
    let words = hash.as_chunks().0.iter().copied().map(u64::from_le_bytes);
    let mixed = words.fold(0, |mixed: u64, word| {
        let product = u128::from(mixed ^ word ^ 0x2545_f491_4f6c_dd1d) * 0x9e37_79b9_7f4a_7c15;
        product as u64 ^ (product >> 64) as u64
    });
    mixed | 1
}

/// Each entry is a tag and a serial. The tag of an empty one is 0.
pub struct Marks(Vec<[u32; 2]>);

impl Marks {
    pub fn new(capacity: usize) -> Self {
        Self(vec![[0; 2]; capacity.next_multiple_of(WAYS)])
    }

    pub fn get(&self, hash: &BlockHash) -> Option<Serial> {
        let (first, tag) = self.place(hash);
        let entry = self.0[first..first + WAYS].iter().find(|it| it[0] == tag);
        entry.map(|it| it[1])
    }

    /// Marks `hash` with the newest serial, and returns the one that it had.
    pub fn replace(&mut self, hash: &BlockHash, newest: Serial) -> Option<Serial> {
        let (first, tag) = self.place(hash);
        let entries = self.0[first..first + WAYS].iter_mut();
        let entry = entries.max_by_key(|it| (it[0] == tag, it[0] == 0, newest.wrapping_sub(it[1])));
        let old = std::mem::replace(entry?, [tag, newest]);
        (old[0] == tag).then_some(old[1])
    }

    fn place(&self, hash: &BlockHash) -> (usize, u32) {
        let print = fingerprint(hash);
        let set = ((print >> 32) * (self.0.len() / WAYS) as u64) >> 32;
        (set as usize * WAYS, print as u32)
    }
}
