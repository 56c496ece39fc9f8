//! The ghost cache's index, from a prefix's hash to the latest entry that covers it.
//!
//! It is a set-associative table of fixed size, like a CPU's cache. A full set drops its oldest.

use crate::chain::BlockHash;

/// The slots in one set. They fill one cache line.
const WAYS: usize = 8;

/// The low bits of an entry's number. They tell apart far more entries than are remembered.
pub type Serial = u32;

/// A short digest of a hash. It is never 0, and it is the same in every run.
pub fn fingerprint(hash: &BlockHash) -> u64 {
    let words = hash.as_chunks().0.iter().copied().map(u64::from_le_bytes);
    let mixed = words.fold(0, |mixed: u64, word| {
        let product = u128::from(mixed ^ word ^ 0x2545_f491_4f6c_dd1d) * 0x9e37_79b9_7f4a_7c15;
        product as u64 ^ (product >> 64) as u64
    });
    mixed | 1
}

/// Each slot is a tag and a serial. An empty slot has the tag 0.
pub struct GhostIndex(Vec<[u32; 2]>);

impl GhostIndex {
    pub fn new(capacity: usize) -> Self {
        // Zeroed arrays of integers come from `calloc`, so unused sets take no memory.
        Self(vec![[0; 2]; capacity.next_multiple_of(WAYS)])
    }

    pub fn get(&self, hash: &BlockHash) -> Option<Serial> {
        let (first, tag) = self.set_and_tag(hash);
        let set = &self.0[first..first + WAYS];
        set.iter().find(|it| it[0] == tag).map(|it| it[1])
    }

    /// Points a hash at the newest entry, and returns the entry that it pointed at before.
    pub fn replace(&mut self, hash: &BlockHash, newest: Serial) -> Option<Serial> {
        let (first, tag) = self.set_and_tag(hash);
        let set = self.0[first..first + WAYS].iter_mut();
        let slot = set.max_by_key(|it| (it[0] == tag, it[0] == 0, newest.wrapping_sub(it[1])));
        let old = std::mem::replace(slot?, [tag, newest]);
        (old[0] == tag).then_some(old[1])
    }

    pub fn capacity(&self) -> usize {
        self.0.len()
    }

    /// The position, tag and serial of each slot that is in use.
    pub fn slots(&self) -> impl Iterator<Item = (usize, u32, Serial)> {
        let slots = self.0.iter().enumerate();
        slots.filter_map(|(position, &[tag, serial])| (tag != 0).then_some((position, tag, serial)))
    }

    pub fn set_slot(&mut self, position: usize, tag: u32, serial: Serial) {
        self.0[position] = [tag, serial];
    }

    /// The first slot of a hash's set, and its tag.
    fn set_and_tag(&self, hash: &BlockHash) -> (usize, u32) {
        let print = fingerprint(hash);
        let set = ((print >> 32) * (self.0.len() / WAYS) as u64) >> 32;
        (set as usize * WAYS, print as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_set_drops_its_oldest_slot_even_as_serials_wrap_around() {
        let mut index = GhostIndex::new(WAYS);
        let serial = |number: u8| (Serial::MAX - 3).wrapping_add(number.into());
        for number in 0..=WAYS as u8 {
            assert_eq!(index.replace(&[number; 32], serial(number)), None);
        }
        assert_eq!(index.get(&[0; 32]), None);
        for number in 1..=WAYS as u8 {
            assert_eq!(index.get(&[number; 32]), Some(serial(number)));
        }
        assert_eq!(index.replace(&[5; 32], serial(9)), Some(serial(5)));
    }
}
