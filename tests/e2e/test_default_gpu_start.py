"""Real engines that start as they do by default on a GPU, with fixed memory that vLLM measures.

vLLM reserves addresses for an estimate, warms up, and only then settles the pool's size and makes
its connectors. The device's figures are made up (`fake_gpu`), and its pages are the host's.
"""

import random
import threading
from functools import partial
from typing import NamedTuple

import pytest
from vllm import LLM

from support import fake_gpu, tiny_models
from support.fake_gpu import GIB, TOTAL
from support.reference_model import ReferenceModel, greedy_params

MIB = 2**20
CONTEXT, NCCL = 3 * GIB // 4, 5 * GIB // 4
# The fake's activation peak, and vLLM's margin of three quarters of it.
HEADROOM = 7 * GIB // 2
LEFT_FOR_KV = 64 * MIB
WEIGHTS = TOTAL - CONTEXT - NCCL - HEADROOM - LEFT_FOR_KV

MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
MODELS = {
    "dense": (tiny_models.save_dense, {}),
    "hybrid-mtp": (partial(tiny_models.save_gated_delta_net, key_heads=1), MTP),
}
WITH_HOST = [f"{model}+host" for model in MODELS]


def only(*names):
    return pytest.mark.parametrize("engine", names, indirect=True)


class Engine(NamedTuple):
    llm: LLM
    reference: ReferenceModel

    @property
    def core(self):
        return self.llm.llm_engine.engine_core.engine_core

    @property
    def manager(self):
        return self.core.scheduler.kv_cache_manager

    @property
    def runner(self):
        return self.core.model_executor.driver_worker.model_runner

    def hit_of(self, prompt):
        """Checks the answer against transformers, and returns the length of the hit."""
        (output,) = self.llm.generate([prompt], greedy_params(3), use_tqdm=False)
        self.reference.assert_output_agrees(output)
        return output.num_cached_tokens

    def step_until_idle(self):
        """An engine in its caller's process steps only for requests, and not for copies."""
        while self.core.scheduler.has_requests() or self.core.batch_queue:
            self.core.step_fn()

    def leave_to_the_host(self, prompt):
        """Has a prompt cached, and then takes the device's memory away and back."""
        self.hit_of(prompt)
        self.step_until_idle()
        self.core.sleep(1, "abort", False)
        assert self.runner.extensible_kv_cache.physical_bytes == 0
        self.core.wake_up()


@pytest.fixture(scope="module")
def engine(request, tmp_path_factory):
    name, _, has_host = request.param.partition("+")
    (save_model, settings), folder = MODELS[name], tmp_path_factory.mktemp("gpu")
    model = str(save_model(folder / "model"))
    text = random.Random(0).choices(range(tiny_models.VOCABULARY), k=2000)
    options = {"host": "8MiB"} if has_host else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        gpu = fake_gpu.FakeGpu()
        fake_gpu.start_as_on_a_gpu(patch, gpu, CONTEXT, NCCL, WEIGHTS)
        gpu.install(patch, fake_gpu.build_driver(folder))
        llm = LLM(
            model,
            skip_tokenizer_init=True,
            max_model_len=160,
            max_num_seqs=2,
            max_num_batched_tokens=96,
            additional_config={"kv_cache_backend": "kvtide", "kv_cache_backend_config": options},
            **settings,
        )
        yield Engine(llm, ReferenceModel(model, text, tolerance=1e-4))
        llm.llm_engine.engine_core.shutdown()


@only("dense", pytest.param("hybrid-mtp", marks=pytest.mark.long), *WITH_HOST)
def test_the_pool_is_what_vllm_measured_and_hits_are_right(engine):
    cache, manager = engine.runner.extensible_kv_cache, engine.manager
    assert manager.controller is None
    assert manager.layout.num_blocks == cache.num_committed_blocks
    assert LEFT_FOR_KV // 2 < cache.physical_bytes <= LEFT_FOR_KV < cache.buffer.capacity_bytes
    prompt = engine.reference.prompt(0, 70)
    assert engine.hit_of(prompt) == 0
    assert engine.hit_of(prompt) >= 32
    if manager.host is not None:
        engine.leave_to_the_host(prompt)
        assert engine.hit_of(prompt) == manager.host.num_hit_tokens >= 32


@only("dense+host")
def test_a_copy_that_fails_costs_its_hit(engine, monkeypatch):
    link = engine.runner.kv_connector.kv_connector.worker_handler._loads.link

    def copy_wrongly_and_fail(sources, destinations, copy=link.copy):
        copy(sources[::-1], destinations)
        raise RuntimeError("the driver has refused")

    engine.leave_to_the_host(prompt := engine.reference.prompt(100, 70))
    with monkeypatch.context() as patch:
        patch.setattr(link, "copy", copy_wrongly_and_fail)
        assert engine.hit_of(prompt) == 0
    engine.leave_to_the_host(prompt)
    assert engine.hit_of(prompt) == 64


@only("dense+host")
def test_a_copy_that_never_ends_hangs_no_pause_sleep_or_shutdown(engine, monkeypatch):
    worker, is_over = engine.runner.kv_connector.kv_connector.worker_handler, threading.Event()
    monkeypatch.setattr(worker._stores.link, "wait", is_over.wait)
    monkeypatch.setattr("kvtide.vllm._host.tier._GRACE_SECONDS", 0.01)
    monkeypatch.setattr("kvtide.vllm._host.worker._SHUTDOWN_SECONDS", 0.01)
    try:
        engine.hit_of(engine.reference.prompt(200, 70))
        engine.step_until_idle()
        assert engine.manager.host.is_stalled
        with pytest.raises(RuntimeError, match="has not ended"):
            engine.core.sleep(1)
        engine.core.resume_scheduler()
        assert engine.hit_of(engine.reference.prompt(200, 70)) == 0
        worker.shutdown()
    finally:
        is_over.set()
