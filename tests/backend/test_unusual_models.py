"""Models whose prompts must run whole, or whose KV does not follow from its prefix alone."""

import pytest
from vllm.config import MultiModalConfig
from vllm.v1.request import RequestStatus

from support.bare_scheduler import (
    attention_group,
    build_scheduler,
    engine_config,
    new_request,
    stock_hasher,
)
from support.oracle.engine import CheckedEngine, image
from support.oracle.host import HostTransfers, with_host
from support.oracle.models import hybrid, window_group

UNCHUNKED = {"enable_chunked_prefill": False, "max_model_len": 4096, "max_num_batched_tokens": 4096}
PREFIX_LM = UNCHUNKED | {
    "scheduler_cls": "vllm.v1.core.sched.prefix_lm_scheduler.PrefixLMScheduler"
}


def unchunked_hybrid(backend):
    return CheckedEngine(backend, 2000, hybrid(16, checkpoint_alignment=16), **UNCHUNKED)


def num_chunks(engine, prompts_by_step):
    """How many steps each prompt has taken."""
    counts = {}
    for prompts in (*prompts_by_step, *[[]] * 10):
        for prompt in prompts:
            engine.add(name := str(len(counts)), prompt, 1)
            counts[name] = 0
        for name in engine.step().num_scheduled_tokens:
            counts[name] += 1
    assert not engine.scheduler.has_unfinished_requests()
    return list(counts.values())


@pytest.mark.parametrize(
    "prompts_by_step",
    [
        [[range(900)]],
        [[[*range(800), *[end] * 100] for end in (1, 2)]],
        [[range(900)], [], [[*range(16 * n), *[1] * 2000] for n in range(8, 0, -1)], [[9] * 450]],
    ],
    ids=["a tail", "a junction", "a shared step"],
)
def test_without_chunked_prefill_no_prompt_is_split_that_stock_runs_whole(prompts_by_step):
    ours, stock = (
        num_chunks(unchunked_hybrid(it), prompts_by_step) for it in ("kvtide", "default")
    )
    assert all(own <= stocks for own, stocks in zip(ours, stock, strict=True)), (ours, stock)


def test_without_chunked_prefill_a_long_prompt_with_an_image_starts():
    engine = unchunked_hybrid("kvtide")
    engine.add_encoder(8)
    assert engine.serve(range(900), mm_features=[image("picture", 2, 4)]) == 0


@pytest.mark.parametrize(("pruning_rate", "first_chunk"), [(None, 784), (0.5, 900)])
def test_a_pruned_video_is_not_split_for_a_checkpoint(pruning_rate, first_chunk, vllm_log):
    config = engine_config("kvtide", max_model_len=4096, max_num_batched_tokens=4096)
    config.model_config.multimodal_config = MultiModalConfig(video_pruning_rate=pruning_rate)
    scheduler = build_scheduler(config, 2000, hybrid(16, checkpoint_alignment=16))
    scheduler.add_request(new_request("video", list(range(900)), 1, stock_hasher(16)))
    assert scheduler.schedule().num_scheduled_tokens == {"video": first_chunk}
    assert ("splits no prompt" in vllm_log.text) == bool(pruning_rate)


def test_a_prefix_lm_merges_no_blocks_since_their_kv_depends_on_later_tokens():
    engine = CheckedEngine("kvtide", 300, **PREFIX_LM)
    for end in (1, 2):
        engine.add(str(end), [*range(64), *[end] * 8], 20, xargs={"prefix_lm_len": 32})
    engine.drain()
    assert engine.manager.num_merged_blocks == 0
    (cause,) = (feature.cause for feature in engine.scheduler.features if feature.name == "dedup")
    assert "PrefixLM" in cause


def test_a_prefix_lm_hits_only_its_prefix_on_the_host_too():
    settings = PREFIX_LM | {"max_model_len": 160, "max_num_batched_tokens": 160}
    engine = CheckedEngine("kvtide", 12, **settings, **with_host(100))
    HostTransfers(engine)
    prompts = [range(start, start + 150) for start in (0, 1000, 2000, 0)]
    hits = [engine.serve(prompt, xargs={"prefix_lm_len": 32}) for prompt in prompts]
    assert hits == [0, 0, 0, 32]


@pytest.mark.parametrize(("is_read_only", "hit"), [(False, 80), (True, 32)])
def test_a_diffusion_answer_is_a_hit_only_if_it_was_committed(is_read_only, hit):
    groups = [attention_group(16), window_group(16, 32)]
    engine = CheckedEngine("kvtide", 64, groups, async_scheduling=False)
    request = engine.add("asking", range(40), 49, xargs={"diffusion_read_only": is_read_only})
    engine.step()
    # The oracle has no diffusion model, so this does what vLLM's scheduler does for one canvas.
    engine.manager.allocate_slots(request, 48)
    request.append_output_token_ids([1] * 48)
    request.num_computed_tokens += 48
    engine.manager.cache_blocks(request, request.num_computed_tokens)
    engine.scheduler.finish_requests("asking", RequestStatus.FINISHED_LENGTH_CAPPED)
    assert engine.manager.get_num_cached_tokens(engine.add("next", request.all_token_ids, 1)) == hit
