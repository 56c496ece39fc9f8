//! Block hashes, and the chains of them that name a request's prefixes.

use std::ops::Range;

use crate::error::Result;

/// A digest of one block's tokens and of everything before them.
pub type BlockHash = [u8; 32];

/// A request's block hashes, first to last.
///
/// The caller keeps them. The cache reads only those that a call needs, which for most decode
/// steps is none.
pub trait Chain {
    /// How many hashes there are.
    fn num_hashes(&self) -> usize;

    /// The hash at `index`, which is below [`Chain::num_hashes`].
    fn hash_at(&self, index: usize) -> Result<BlockHash>;

    /// A copy of the hashes at these indices.
    fn read(&self, indices: Range<usize>) -> Result<Vec<BlockHash>> {
        indices.map(|index| self.hash_at(index)).collect()
    }
}

impl<T: AsRef<[BlockHash]> + ?Sized> Chain for T {
    fn num_hashes(&self) -> usize {
        self.as_ref().len()
    }

    fn hash_at(&self, index: usize) -> Result<BlockHash> {
        Ok(self.as_ref()[index])
    }
}
