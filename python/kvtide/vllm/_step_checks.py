"""Refuses the settings under which some request would never finish, or would finish wrong."""

from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv

from kvtide._core.layout import ChunkedLocal, Layout, SlidingWindow, State


def require_progress(
    config: VllmConfig, layout: Layout, step_budget: int, chunk_alignment: int = 1
) -> None:
    num_drafts = config.num_scheduled_spec_tokens
    # The last chunk takes in the one before it, if that would leave too few tokens.
    last_chunk = layout.min_last_chunk + chunk_alignment - 1
    # vLLM never splits a padded verification, nor the tokens that a drafter reads ahead.
    if step_budget < (indivisible := max(1 + num_drafts, last_chunk)):
        raise ValueError(
            f"A step can take {step_budget} tokens, but with {num_drafts} speculative tokens a "
            f"request can need {indivisible} at once. Raise --max-num-batched-tokens."
        )
    if 0 < (limit := config.scheduler_config.long_prefill_token_threshold) < last_chunk:
        raise ValueError(
            f"A prefill can take {limit} tokens a step, but this drafter needs its last "
            f"{last_chunk} at once. Raise --long-prefill-token-threshold."
        )
    for group in layout.groups:
        if isinstance(group.kind, State) and group.block_size <= num_drafts:
            raise ValueError(
                f"{num_drafts} speculative tokens can cross two boundaries between blocks of "
                f"{group.block_size}, and vLLM saves the recurrent state at only one. Raise "
                "--block-size, or use fewer speculative tokens."
            )
    transfer = config.kv_transfer_config
    rewinds = transfer is not None and transfer.kv_load_failure_policy == "recompute"
    # With several groups, vLLM starts such a request afresh.
    if rewinds and len(layout.groups) == 1 and layout.groups[0].max_blocks_per_request is not None:
        raise ValueError(
            f"After a failed load vLLM would resume the {layout.groups[0].kind.name} layers "
            'from blocks that they never loaded. Set "kv_load_failure_policy" to "fail".'
        )


def safe_step_budget(config: VllmConfig, layout: Layout) -> int:
    """The longest chunk that a request can always get blocks for, with the pool to itself.

    vLLM sizes a window for its chunks, but not for the slots that a drafter takes past them.
    """
    scheduler, lookahead = config.scheduler_config, config.num_lookahead_tokens
    longest = config.model_config.max_model_len
    windows = [it for it in layout.groups if isinstance(it.kind, SlidingWindow | ChunkedLocal)]
    peak = sum(it.max_blocks_per_request or cdiv(longest, it.block_size) for it in layout.groups)
    overhang = sum(cdiv(lookahead, it.block_size) for it in windows)
    is_tight = (
        overhang and scheduler.enable_chunked_prefill and peak + overhang >= layout.num_blocks
    )
    return scheduler.max_num_batched_tokens - (lookahead if is_tight else 0)
