"""Tiny models whose prefixes come back from the host tier, against transformers."""

import random
import threading
import time
from unittest import mock

import pytest
from vllm import LLM

from kvtide.vllm._host.connector import host_worker
from support import tiny_models
from support.reference_model import ReferenceModel, greedy_params

MTP = {"method": "mtp", "num_speculative_tokens": 3}
# Each pool holds about two of the prompts.
CASES = {
    "window": (tiny_models.save_sliding_window, {"num_gpu_blocks_override": 28}),
    "hybrid-mtp": (
        lambda folder: tiny_models.save_gated_delta_net(folder, key_heads=1),
        {"num_gpu_blocks_override": 26, "speculative_config": MTP, "prefix_match_unit": 8},
    ),
}


def assert_leaves_the_gil_to_a_copy(llm, fill_a_block):
    """Whether a spinning loop starves a thread depends on the machine, so this counts sleeps."""
    engine = llm.llm_engine.engine_core.engine_core
    may_copy = threading.Event()
    with (
        mock.patch.object(host_worker()._stores.link, "wait", may_copy.wait),
        mock.patch("kvtide.vllm._host.loop.time", wraps=time) as clock,
    ):
        try:
            fill_a_block()
            while not engine.scheduler.kv_cache_manager.host.is_copying:
                llm.llm_engine.step()
            clock.sleep.reset_mock()
            for _ in range(3):
                llm.llm_engine.step()
            assert clock.sleep.call_count == 3
        finally:
            may_copy.set()


@pytest.mark.parametrize("case", CASES)
def test_prompts_and_answers_come_back_from_the_host(case, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    save_model, options = CASES[case]
    model = str(save_model(tmp_path))
    text = random.Random(0).choices(range(tiny_models.VOCABULARY), k=2000)
    reference = ReferenceModel(model, text, tolerance=1e-4)
    chosen = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": {"host": "8MiB"}}
    sizes = {"max_model_len": 160, "max_num_seqs": 4, "max_num_batched_tokens": 96}
    options |= {"skip_tokenizer_init": True, "async_scheduling": True, "disable_log_stats": False}
    llm = LLM(model, additional_config=chosen, **sizes, **options)

    def generate(prompt, num_tokens):
        (output,) = llm.generate([prompt], greedy_params(num_tokens), use_tqdm=False)
        reference.assert_output_agrees(output)
        return output

    def host_hits():
        (metric,) = (it for it in llm.get_metrics() if it.name == "vllm:external_prefix_cache_hits")
        return metric.value

    try:
        turn = generate(reference.prompt(0, 60), 12)
        other = reference.prompt(100, 78)
        generate(other, 1)
        for start in range(200, 800, 150):
            generate(reference.prompt(start, 150), 1)
        assert host_hits() == 0

        next_turn = turn.prompt_token_ids + list(turn.outputs[0].token_ids) + [1, 2]
        hits = [generate(prompt, 4).num_cached_tokens for prompt in (next_turn, other)]
        # The answer ends past token 64, and the prompt before it.
        assert min(hits) >= 64
        assert host_hits() == sum(hits)

        # In its caller's process, an engine does not step until its copies have ended.
        generate(last := reference.prompt(900, 70), 1)
        engine = llm.llm_engine.engine_core.engine_core
        while not engine.scheduler.kv_cache_manager.host.is_copying:
            assert engine.scheduler.has_requests()
            engine.step_fn()
        engine.pause_scheduler("abort", True, False)
        assert not engine.scheduler.kv_cache_manager.host.is_copying
        engine.resume_scheduler()
        assert generate(last, 4).num_cached_tokens >= 64

        assert_leaves_the_gil_to_a_copy(llm, lambda: generate(reference.prompt(1100, 70), 1))

        assert llm.reset_prefix_cache()
        assert generate(reference.prompt(200, 150), 1).num_cached_tokens == 0
        engine.scheduler.kv_cache_manager.check_integrity()
    finally:
        llm.llm_engine.engine_core.shutdown()
