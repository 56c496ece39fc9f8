//! `kvtide.hash_blocks`.

use kvtide_core::BlockHasher;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

use crate::arguments::{Count, Tokens};
use crate::errors::{InvalidArgumentError, OrRaise};
use crate::headroom::require_blocks;

/// Shorter runs hash in a fraction of a millisecond, and winning the GIL back can take five.
const MIN_TOKENS_TO_RELEASE_GIL: usize = 8192;

/// The chained hash of each full block of `tokens`, byte for byte as vLLM computes it.
///
/// `parent` is the hash of the block before `tokens`. With `lookahead`, a hash also covers that
/// many tokens after its block.
#[pyfunction]
#[pyo3(
    signature = (tokens, block_size, *, parent = None, algorithm = "sha256", lookahead = Count(0)),
    text_signature = "(tokens, block_size, *, parent=None, algorithm='sha256', lookahead=0)"
)]
pub fn hash_blocks<'py>(
    py: Python<'py>,
    tokens: Tokens,
    block_size: Count,
    parent: Option<&[u8]>,
    algorithm: &str,
    lookahead: Count,
) -> PyResult<Bound<'py, PyList>> {
    require_blocks(tokens.0.len() / block_size.0.max(1))?;
    let algorithm = algorithm.parse().or_raise()?;
    let hasher = BlockHasher::new(algorithm, block_size.0, lookahead.0).or_raise()?;
    let parent = match parent {
        None => hasher.default_root(),
        Some(bytes) => bytes.try_into().map_err(|_| {
            InvalidArgumentError::new_err(format!("parent must have 32 bytes, got {}", bytes.len()))
        })?,
    };
    let hash = || hasher.hash(parent, &tokens.0);
    let is_long = tokens.0.len() >= MIN_TOKENS_TO_RELEASE_GIL;
    let hashes = if is_long { py.detach(hash) } else { hash() };
    PyList::new(py, hashes.iter().map(|hash| PyBytes::new(py, hash)))
}
