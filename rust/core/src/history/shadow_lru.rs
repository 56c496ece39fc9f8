//! A shadow LRU cache, which tells what stock vLLM's policy would hold in the same pool.
//!
//! The ghost cache's entries are in the order of their last use, so they are an LRU stack. LRU
//! would hold the newest of them, as far back as their sizes add up to the free blocks. The shadow
//! is only that place in the stack, and the sum.
//!
//! For example, the newest entries have 30, 50 and 40 blocks, and 100 blocks are free. LRU would
//! hold the first two, and 20 blocks of the third.

use std::cmp::Ordering;

use crate::config::Layout;

pub struct ShadowLru {
    /// The number of the oldest entry that LRU would hold any of.
    oldest: u64,
    /// The size of that entry and all later ones. Sizes are in tokens of full attention.
    size: usize,
    /// The size that LRU would have evicted from the end of the oldest entry.
    evicted: usize,
    hash_block_size: usize,
    checkpoint_size: usize,
}

impl ShadowLru {
    pub fn new(layout: &Layout) -> Self {
        Self {
            oldest: 0,
            size: 0,
            evicted: 0,
            hash_block_size: layout.settings.hash_block_size,
            checkpoint_size: layout.checkpoint_size,
        }
    }

    pub fn oldest(&self) -> u64 {
        self.oldest
    }

    /// Makes a new shadow hold none of the entries before this one.
    pub fn start_at(&mut self, number: u64) {
        self.oldest = number;
    }

    /// How many hashes at an entry's end LRU would have evicted.
    pub fn num_evicted_from(&self, number: u64) -> u32 {
        match number.cmp(&self.oldest) {
            Ordering::Greater => 0,
            Ordering::Equal if self.evicted == 0 => 0,
            // Attention is of no use without its checkpoint, which goes first.
            Ordering::Equal if self.checkpoint_size == 0 => {
                (self.evicted / self.hash_block_size) as u32
            }
            _ => u32::MAX,
        }
    }

    /// Updates the total size, as an entry's unused part changes from one length to another.
    pub fn resize(&mut self, number: u64, from: u32, to: u32) {
        if number >= self.oldest {
            self.size = self.size + self.size_of(to) - self.size_of(from);
        }
    }

    /// Drops the oldest entry, which has `num_hashes`, if the later ones alone fill `capacity`.
    pub fn drop_oldest(&mut self, num_hashes: u32, capacity: usize) -> bool {
        let rest = self.size - self.size_of(num_hashes);
        if rest >= capacity {
            (self.oldest, self.size, self.evicted) = (self.oldest + 1, rest, 0);
        } else {
            self.evicted = self.evicted.max(self.size.saturating_sub(capacity));
        }
        rest >= capacity
    }

    /// An entry's attention, and the checkpoint at its end.
    fn size_of(&self, num_hashes: u32) -> usize {
        match num_hashes {
            0 => 0,
            _ => num_hashes as usize * self.hash_block_size + self.checkpoint_size,
        }
    }
}
