"""vLLM's split and ours get the same seeded random offers."""

import random
from collections import Counter

import pytest

from support.bare_scheduler import attention_group, build_scheduler, new_request, state_group
from support.oracle.engine import checked_config
from support.oracle.models import hybrid
from support.vllm_releases import IS_0_35

FINE = {"prefix_match_unit": 4}
SETTINGS = {
    "plain": (None, {}),
    "look-ahead": (None, {"drafts": 1, "reads_ahead": 1}),
    "checkpoints": (4, {}),
    "inside blocks": (None, FINE),
    "inside blocks, checkpoints": (4, FINE),
    "inside blocks, junctions": (None, FINE | {"enable_mamba_shared_prefix_checkpoint": True}),
    "short chunks": (None, {"long_prefill_token_threshold": 10}),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_splits_agree_but_for_the_differences_that_we_mean(name):
    (alignment, settings), rng, seen = SETTINGS[name], random.Random(name), Counter()
    stock, ours = (
        build_scheduler(checked_config(backend, **settings), 999, hybrid(16, 1, alignment))
        for backend in ("default", "kvtide")
    )
    unit = stock.hash_block_size
    for _ in range(5000):
        request = new_request("request", [0] * rng.randint(1, 80), 99, None)
        request.append_output_token_ids([0] * rng.choice([0, 0, rng.randint(1, 40)]))
        length = request.num_tokens
        start = rng.randrange(length) // (grid := rng.choice([1, unit, 16])) * grid
        junction = request.shared_prefix_boundary = (
            rng.choice([0, rng.randrange(length)]) // unit * unit
        )
        hits = rng.choice([(0, 0), (start, 0), (start // 32 * 16, start - start // 32 * 16)])
        request.num_computed_tokens = start - sum(hits)
        offer = min(
            length - start, rng.randint(1, 90), settings.get("long_prefill_token_threshold", 99)
        )

        theirs, chunk = (
            it._mamba_block_aligned_split(request, offer, *hits) for it in (stock, ours)
        )
        assert 0 < chunk <= offer
        seen["shortened" if chunk < offer else "whole"] += 1
        if theirs == 0:
            # Nothing is ahead of this request, so waiting would gain it nothing.
            assert (start + chunk - 1) // 16 == start // 16
            seen["stock waits"] += 1
        elif alignment and start < junction and start % 16:
            # A junction ends the chunk before its checkpoint, so the next boundary counts again.
            assert chunk <= theirs
        elif alignment and request.num_output_tokens:
            # The worker finds the checkpoint from the chunk's end, which is one past stock's.
            assert chunk == theirs or offer in (chunk, theirs)
        else:
            assert chunk == theirs
    assert min(seen["shortened"], seen["whole"]) > 500
    assert (seen["stock waits"] > 0) == (name != "short chunks")


@pytest.mark.skipif(IS_0_35, reason="vLLM 0.35 does not align chunks")
def test_no_chunk_crosses_a_boundary_to_an_end_that_vllm_would_move():
    """An aligned prefill never ends with one token, so an end at 88 would become 84."""
    groups = [attention_group(8), state_group(8, 0, 4, prefill_chunk_alignment=4)]
    scheduler = build_scheduler(checked_config("kvtide", block_size=8), 999, groups)
    request = new_request("request", [0] * 89, 99, None)
    assert scheduler._mamba_block_aligned_split(request, 24, 64) == 16
    # With no earlier boundary, the request must still get on.
    assert scheduler._mamba_block_aligned_split(request, 8, 80) > 0
    # A resumed request's prefill ends one token early, which vLLM would move too.
    request.append_output_token_ids([0])
    assert scheduler._mamba_block_aligned_split(request, 13, 76) == 4
