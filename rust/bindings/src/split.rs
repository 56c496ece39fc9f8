//! `kvtide.aligned_split`.

use pyo3::prelude::*;

use crate::arguments::Count;
use crate::errors::OrRaise;

/// How many tokens to compute next, so that recurrent states land on block boundaries.
///
/// The request has `num_tokens` tokens, its output so far included, and a state after the first
/// `num_computed`. The answer is at most `budget`, and is 0 only with no budget or no token left.
/// `num_prompt_tokens` defaults to `num_tokens`.
#[pyfunction]
#[pyo3(signature = (num_computed, num_tokens, *, budget, block_size, num_prompt_tokens = None))]
pub fn aligned_split(
    num_computed: Count,
    num_tokens: Count,
    budget: Count,
    block_size: Count,
    num_prompt_tokens: Option<Count>,
) -> PyResult<usize> {
    let (start, length) = (num_computed.0, num_tokens.0);
    let num_prompt_tokens = num_prompt_tokens.map_or(length, |count| count.0);
    kvtide_core::aligned_split(start, budget.0, block_size.0, num_prompt_tokens, length).or_raise()
}
