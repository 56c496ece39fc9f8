"""Replay's hits beside those of the real scheduler, and its sizes beside a real engine's."""

from collections import Counter
from dataclasses import astuple, replace

import pytest
from vllm import LLM
from vllm.v1.outputs import ModelRunnerOutput

from kvtide.replay._engine import Engine
from kvtide.replay._geometry import STEP_TOKENS, Geometry
from kvtide.replay._hub import load_model
from kvtide.replay._model import FULL, STATE, WINDOW, Model
from kvtide.replay._prompts import hash_prompts
from kvtide.replay._sweep import POLICIES
from kvtide.replay._synthetic import synthetic_trace
from support import tiny_models
from support.bare_scheduler import (
    VOCAB_SIZE,
    attention_group,
    build_scheduler,
    engine_config,
    new_request,
    stock_hasher,
)
from support.oracle.models import hybrid, window_group

BLOCK, NUM_BLOCKS = 512, 400
MODELS = {
    "dense": ({FULL: 1}, [attention_group(BLOCK)]),
    "hybrid": ({FULL: 1, STATE: 3}, hybrid(BLOCK, num_states=3)),
    "window": ({FULL: 1, WINDOW: 1}, [attention_group(BLOCK), window_group(BLOCK, 1000)]),
}


def tokens_of(request):
    """Each id stands for a few tokens that name it, and padding."""
    tokens = []
    for prefix in request.prefixes:
        tokens += [int.from_bytes(prefix[i : i + 4]) % VOCAB_SIZE for i in (0, 4, 8)]
        tokens += [0] * (BLOCK - 3)
    return tokens[: request.num_tokens]


def serve(scheduler, request):
    scheduler.add_request(request)
    hit = 0
    while scheduler.requests:
        step = scheduler.schedule()
        assert step.total_num_scheduled_tokens
        hit += sum(it.num_computed_tokens for it in step.scheduled_new_reqs)
        sampled = [] if request.is_prefill_chunk else [0]
        output = ModelRunnerOutput(req_ids=[request.request_id], sampled_token_ids=[sampled])
        scheduler.update_from_output(step, output)
    return hit


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", MODELS)
def test_each_request_hits_what_it_does_under_the_real_scheduler(name, policy):
    layers, groups = MODELS[name]
    options = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": {"eviction": policy}}
    config = engine_config(
        "kvtide", additional_config=options, block_size=BLOCK, max_num_batched_tokens=STEP_TOKENS
    )
    scheduler, hasher = build_scheduler(config, NUM_BLOCKS, groups), stock_hasher(BLOCK)
    geometry = Geometry.of(Model(layers, 1, window=1000, state_bytes=1), BLOCK, 2)
    engine, trace = Engine(geometry.layout(NUM_BLOCKS, policy)), synthetic_trace(300)

    expected = [
        serve(scheduler, new_request(str(number), tokens_of(request), 1, hasher))
        for number, request in enumerate(trace.requests)
    ]
    assert [engine.prefill(prompt) for prompt in hash_prompts(trace, geometry)] == expected
    assert engine.missed_tokens == scheduler.kv_cache_manager.missed_tokens
    assert sum(expected) > 0
    assert engine.missed_tokens["evicted"] > 0


@pytest.mark.parametrize(
    "save",
    [tiny_models.save_dense, tiny_models.save_sliding_window, tiny_models.save_gated_delta_net],
)
def test_a_models_blocks_are_those_of_a_real_engine(save, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    memory = 2**24
    llm = LLM(
        str(save(tmp_path)),
        skip_tokenizer_init=True,
        max_model_len=64,
        max_num_seqs=1,
        kv_cache_memory_bytes=memory,
        additional_config={"kv_cache_backend": "kvtide"},
    )
    real = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager.layout
    llm.llm_engine.engine_core.shutdown()

    # On the CPU every value has 32 bits, and the kernels ask for no alignment.
    model = load_model(str(tmp_path))
    model = replace(model, state_bytes=2 * model.state_bytes, state_alignment=1)
    geometry = Geometry.of(model, 16, bytes_per_value=4)
    assert memory // geometry.block_bytes == real.num_blocks
    ours, theirs = (
        Counter((group.kind.name, astuple(group.kind)[:1], group.block_size) for group in it.groups)
        for it in (geometry, real)
    )
    assert ours == theirs
