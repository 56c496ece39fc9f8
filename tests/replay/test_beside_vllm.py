"""Replay's hits beside those of the real scheduler, and its sizes beside a real engine's."""

import json
import random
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
from kvtide.replay._trace import load_trace
from support import tiny_models
from support.bare_scheduler import (
    attention_group,
    build_scheduler,
    engine_config,
    new_request,
    stock_hasher,
)
from support.oracle.models import hybrid, window_group

BLOCK, NUM_BLOCKS, WINDOW_TOKENS = 16, 200, 40
MODELS = {
    "dense": ({FULL: 1}, [attention_group(BLOCK)]),
    "hybrid": ({FULL: 1, STATE: 3}, hybrid(BLOCK, num_states=3)),
    "window": ({FULL: 1, WINDOW: 1}, [attention_group(BLOCK), window_group(BLOCK, WINDOW_TOKENS)]),
}


def chats(num_requests=150):
    """Rows of chats that send their answers back, under two salts and two system prompts."""
    rng = random.Random(0)

    def text(most):
        return rng.choices(range(1000), k=rng.randint(1, most))

    systems, histories = [text(200), text(200)], {}
    for _ in range(num_requests):
        user = rng.randrange(16)
        history = histories.get(user, [])
        prompt = (history if 0 < len(history) < 500 else rng.choice(systems)) + text(50)
        histories[user] = prompt + (answer := text(90))
        yield {"prompt_token_ids": prompt, "output_token_ids": answer, "cache_salt": f"{user % 2}"}


def serve(scheduler, name, row):
    answer, salt = row["output_token_ids"], row["cache_salt"]
    request = new_request(
        name, row["prompt_token_ids"], len(answer), stock_hasher(BLOCK), cache_salt=salt
    )
    scheduler.add_request(request)
    hit = 0
    while scheduler.requests:
        step = scheduler.schedule()
        assert step.total_num_scheduled_tokens
        hit += sum(it.num_computed_tokens for it in step.scheduled_new_reqs)
        sampled = [] if request.is_prefill_chunk else [answer[request.num_output_tokens]]
        scheduler.update_from_output(step, ModelRunnerOutput([name], sampled_token_ids=[sampled]))
    return hit


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", MODELS)
def test_each_request_hits_what_it_does_under_the_real_scheduler(name, policy, tmp_path):
    layers, groups = MODELS[name]
    backend = "default" if policy == "lru" else "kvtide"
    config = engine_config(backend, block_size=BLOCK, max_num_batched_tokens=STEP_TOKENS)
    scheduler = build_scheduler(config, NUM_BLOCKS, groups)
    expected = [serve(scheduler, str(number), row) for number, row in enumerate(chats())]

    (tmp_path / "trace").write_text(json.dumps(list(chats())))
    geometry = Geometry.of(Model(layers, 1, window=WINDOW_TOKENS, state_bytes=1), BLOCK, 2)
    engine = Engine(geometry, NUM_BLOCKS, policy)
    prompts = hash_prompts(load_trace(tmp_path / "trace"), geometry)
    assert engine.serve(prompts, lambda _: None) == expected
    if backend == "kvtide":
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
    model = replace(model, state_bytes=2 * model.state_bytes, block_multiple=1)
    geometry = Geometry.of(model, 16, bytes_per_value=4)
    assert memory // geometry.block_bytes == real.num_blocks
    ours, theirs = (
        Counter((group.kind.name, astuple(group.kind)[:1], group.block_size) for group in it.groups)
        for it in (geometry, real)
    )
    assert ours == theirs
