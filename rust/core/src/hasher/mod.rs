//! Chained block hashes, byte for byte vLLM's, since routers and external caches compare them.
//!
//! vLLM hashes the serialised tuple `(parent, tokens, extra)`. Here `extra` is `None`, or
//! `(None, *next_tokens)` where a drafter reads past the block. Other keys hold strings, whose
//! pickles depend on object identity, so only Python can hash those.

mod cbor;
mod ints;
mod pickle;

use std::str::FromStr;

use ring::digest::{SHA256, digest};

use crate::chain::BlockHash;
use crate::error::{Error, Result, ensure};

/// What vLLM hashes to get the parent of every first block, unless `PYTHONHASHSEED` is set.
const DEFAULT_SEED: &str = "vllm-none-hash";

/// The values of vLLM's `--prefix-caching-hash-algo` that are implemented here.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Algorithm {
    /// SHA-256 of a pickle, protocol 5.
    Sha256,
    /// SHA-256 of canonical CBOR.
    Sha256Cbor,
}

impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "sha256" => Ok(Self::Sha256),
            "sha256_cbor" => Ok(Self::Sha256Cbor),
            _ => Err(Error::InvalidArgument(format!(
                "unknown hash algorithm {name:?}: use \"sha256\" or \"sha256_cbor\""
            ))),
        }
    }
}

/// Hashes a request's tokens, block by block.
///
/// ```
/// # use kvtide_core::{Algorithm, BlockHasher};
/// let hasher = BlockHasher::new(Algorithm::Sha256, 2, 0)?;
/// let hashes = hasher.hash(hasher.default_root(), &[1, 2, 3, 4, 5]);
/// assert_eq!(hashes[1..], hasher.hash(hashes[0], &[3, 4]));
/// # Ok::<(), kvtide_core::Error>(())
/// ```
#[derive(Debug, Clone, Copy)]
pub struct BlockHasher {
    algorithm: Algorithm,
    block_size: usize,
    lookahead: usize,
}

impl BlockHasher {
    /// The most tokens that one hash can cover. Past 64 KiB, pickle splits its output in frames.
    pub const MAX_TOKENS: usize = 13_000;

    /// Each hash covers a block of `block_size` tokens and the `lookahead` tokens after it.
    pub fn new(algorithm: Algorithm, block_size: usize, lookahead: usize) -> Result<Self> {
        ensure!(
            lookahead < Self::MAX_TOKENS,
            InvalidArgument,
            "lookahead must be below {}, got {lookahead}",
            Self::MAX_TOKENS
        );
        let most = Self::MAX_TOKENS - lookahead;
        ensure!(
            (1..=most).contains(&block_size),
            InvalidArgument,
            "block_size must be from 1 to {most} for hashing, got {block_size}"
        );
        Ok(Self {
            algorithm,
            block_size,
            lookahead,
        })
    }

    /// The parent of a first block, under vLLM's default seed.
    pub fn default_root(&self) -> BlockHash {
        sha256(&match self.algorithm {
            Algorithm::Sha256 => pickle::short_text(DEFAULT_SEED),
            Algorithm::Sha256Cbor => cbor::text(DEFAULT_SEED),
        })
    }

    /// The hashes of the blocks that follow `parent`. An incomplete last block gets none.
    pub fn hash(&self, mut parent: BlockHash, tokens: &[i32]) -> Vec<BlockHash> {
        let write_block = match self.algorithm {
            Algorithm::Sha256 => pickle::write_block,
            Algorithm::Sha256Cbor => cbor::write_block,
        };
        let mut bytes = Vec::new();
        let spans = tokens.windows(self.block_size + self.lookahead);
        let hashes = spans.step_by(self.block_size).map(|span| {
            let (block, next_tokens) = span.split_at(self.block_size);
            bytes.clear();
            write_block(&mut bytes, &parent, block, next_tokens);
            parent = sha256(&bytes);
            parent
        });
        hashes.collect()
    }
}

fn sha256(bytes: &[u8]) -> BlockHash {
    let digest = digest(&SHA256, bytes);
    digest.as_ref().try_into().expect("SHA-256 has 32 bytes")
}
