"""Real elastic engines that start as they would on a GPU, beside an older neighbour.

The device's figures are made up (`fake_gpu`). Its pages are the host's, so to touch one that is not
mapped is a fault here too.
"""

import random
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest.mock import create_autospec

import pytest
from vllm import LLM

from kvtide._native import Account, list_engines
from kvtide.vllm._elastic import estimates
from support import fake_gpu, tiny_models
from support.fake_gpu import GIB, TOTAL
from support.ledger_processes import usage
from support.reference_model import ReferenceModel, greedy_params

CONTEXT, NCCL, WEIGHTS = 3 * GIB // 4, 5 * GIB // 4, 16 * GIB
# The fake's activation peak, and vLLM's margin of three quarters of it.
HEADROOM = 7 * GIB // 2
OLDER_OVERHEAD, OLDER_FLOOR = 20 * GIB, 30 * GIB


class Case(NamedTuple):
    save_model: Callable
    layout: str
    num_drafts: int = 0


# The interpreter runs kvtide's kernels a head at a time.
HYBRID = partial(tiny_models.save_gated_delta_net, key_heads=1)
CASES = {
    "hybrid-mtp": Case(HYBRID, "LBHNC", num_drafts=3),
    "hybrid-block-outermost": Case(HYBRID, "BLHNC"),
    "dense-block-outermost": Case(tiny_models.save_dense, "BHLNC"),
    "dense-head-outermost": Case(tiny_models.save_dense, "LHBNC"),
}


def only(*names):
    return pytest.mark.parametrize("engine", names, indirect=True)


class Older:
    """An idle engine whose cache fills the device. It gives up what the ledger tells it to."""

    SLACK = 64 * 2**20
    """What it gives up on top, so that the newer engine's cache need not wait for it."""

    def __init__(self, gpu):
        self._gpu, self._has_ended = gpu, threading.Event()
        self.account = Account(f"GPU-{fake_gpu.uuid_of(0)}", "default", "older", None)
        self.account.set_quota(OLDER_FLOOR, TOTAL, OLDER_OVERHEAD, TOTAL)
        assert self.account.charge(TOTAL - OLDER_OVERHEAD)
        self.free_after_loading = self.could_grow_during_loading = None
        self._poll()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def during_loading(self, stock):
        def load_model(*args, **kwargs):
            stock(*args, **kwargs)
            self.free_after_loading = self._gpu.free
            self.could_grow_during_loading = self.account.charge(self.SLACK // 2)
            self._count(self.account.mapped)

        return load_model

    def close(self):
        self._has_ended.set()
        self._thread.join()
        self.account.close()

    def _follow(self):
        while not self._has_ended.wait(0.05):
            self._poll()

    def _poll(self):
        allowance, mapped = self.account.poll(usage()), self.account.mapped
        is_over = mapped > allowance.target and not allowance.is_frozen
        self._count(kept := allowance.target - self.SLACK if is_over else mapped)
        self.account.credit(mapped - kept)

    def _count(self, mapped):
        self._gpu.taken["older"] = OLDER_OVERHEAD - HEADROOM + mapped


class Engine(NamedTuple):
    llm: LLM
    reference: ReferenceModel
    gpu: fake_gpu.FakeGpu
    case: Case
    older: Older

    @property
    def core(self):
        return self.llm.llm_engine.engine_core.engine_core

    @property
    def cache(self):
        return self.core.model_executor.driver_worker.model_runner.extensible_kv_cache

    @property
    def record(self):
        return next(it for it in list_engines()[0] if it["name"] == "newer")

    def generate(self, prompts, num_tokens):
        outputs = self.llm.generate(prompts, greedy_params(num_tokens), use_tqdm=False)
        for output in outputs:
            self.reference.assert_output_agrees(output)
        return outputs


@pytest.fixture(scope="module")
def engine(request, tmp_path_factory):
    case, folder = CASES[request.param], tmp_path_factory.mktemp("gpu")
    model = str(case.save_model(folder / "model"))
    text = random.Random(0).choices(range(tiny_models.VOCABULARY), k=2000)
    options = {"name": "newer", "max": "32MiB", "gdn": "kvtide"}
    drafts = {"method": "mtp", "num_speculative_tokens": case.num_drafts}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        patch.setenv("VLLM_KV_CACHE_LAYOUT", case.layout)
        patch.setenv("KVTIDE_LEDGER_DIR", str(folder / "ledger"))
        gpu = fake_gpu.FakeGpu()
        fake_gpu.start_as_on_a_gpu(patch, gpu, CONTEXT, NCCL, WEIGHTS)
        gpu.install(patch, fake_gpu.build_driver(folder))

        from kvtide.vllm._cpu.worker import TorchCpuWorker

        older = Older(gpu)
        patch.setattr(TorchCpuWorker, "load_model", older.during_loading(TorchCpuWorker.load_model))
        patch.setattr(estimates, "_checkpoint_bytes", lambda _: WEIGHTS)
        llm = LLM(
            model,
            skip_tokenizer_init=True,
            max_model_len=160,
            max_num_seqs=2,
            max_num_batched_tokens=64,
            speculative_config=drafts if case.num_drafts else None,
            additional_config={"kv_cache_backend": "kvtide", "kv_cache_backend_config": options},
        )
        yield Engine(llm, ReferenceModel(model, text, tolerance=1e-4), gpu, case, older)
        llm.llm_engine.engine_core.shutdown()
        older.close()


@only(*CASES)
def test_answers_are_right_cold_and_after_a_hit(engine):
    assert engine.core.vllm_config.cache_config.kv_cache_layout == engine.case.layout
    # Drafts cross the end of a block of 32, where a state is saved.
    (cold,) = engine.generate([engine.reference.prompt(0, 58)], num_tokens=12)
    turn = [*cold.prompt_token_ids, *cold.outputs[0].token_ids, *engine.reference.prompt(99, 9)]
    warm = engine.generate([turn, turn], num_tokens=6)
    assert cold.num_cached_tokens == 0
    assert all(it.num_cached_tokens >= 32 for it in warm)
    assert 0 < engine.cache.physical_bytes == engine.record["mapped_bytes"] < 32 * 2**20


@only("dense-block-outermost", "dense-head-outermost")
def test_memory_is_given_back_and_taken_again(engine):
    def fill(first):
        starts = range(first, first + 6)
        engine.generate([engine.reference.prompt(it, 150) for it in starts], num_tokens=2)
        return engine.cache.physical_bytes

    grown = fill(200)
    engine.llm.sleep()
    assert engine.cache.physical_bytes == 0
    engine.llm.wake_up()
    always_mapped = engine.cache.min_committed_blocks * engine.cache.bytes_per_block
    assert always_mapped <= engine.cache.physical_bytes < grown
    assert engine.cache.physical_bytes < fill(400) == engine.record["mapped_bytes"]


@only("hybrid-mtp")
def test_kvtides_kernels_run_on_metadata_that_groups_share(engine, monkeypatch):
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder as Builder

    update = create_autospec(Builder.update_block_table, side_effect=Builder.update_block_table)
    monkeypatch.setattr(Builder, "update_block_table", update)
    engine.generate([engine.reference.prompt(300, 20)], num_tokens=6)
    assert update.called


@only("hybrid-mtp")
def test_a_later_engine_is_charged_for_its_context_and_nccls_buffers(engine):
    overhead = CONTEXT + NCCL + WEIGHTS + HEADROOM
    assert engine.record["overhead_bytes"] == overhead
    assert engine.record["device_room_bytes"] == TOTAL - OLDER_OVERHEAD - overhead


@only("hybrid-mtp")
def test_a_neighbour_keeps_all_of_its_cache_that_still_fits(engine):
    older, room = engine.older, engine.record["device_room_bytes"]
    assert room - 2 * older.SLACK <= older.account.mapped < room
    assert older.free_after_loading >= 2 * HEADROOM - GIB
    assert older.could_grow_during_loading


@only("hybrid-mtp")
def test_neighbours_make_room_for_an_update_of_the_weights(engine, monkeypatch):
    def reload_weights(*_):
        seen.append((engine.gpu.free, engine.older.account.max_charge()))

    seen, before = [], engine.record
    runner = engine.core.model_executor.driver_worker.model_runner
    monkeypatch.setattr(runner, "reload_weights", reload_weights)
    monkeypatch.setattr(estimates, "update_bytes", lambda _: 6 * GIB)
    engine.llm.collective_rpc("reload_weights")
    ((free, left_to_neighbour),) = seen
    assert free >= 6 * GIB + 2 * HEADROOM
    assert left_to_neighbour <= 2 * engine.older.SLACK
    assert engine.older.account.max_charge() >= 6 * GIB
    for key in ("overhead_bytes", "min_bytes"):
        assert engine.record[key] == before[key]


@only("hybrid-mtp")
def test_torch_is_kept_to_its_headroom_though_the_pool_leaves_more(engine):
    # vLLM keeps half a GiB of the headroom from torch.
    cap = WEIGHTS + HEADROOM - GIB // 2
    assert engine.gpu.torch_cap == cap
    # A GPU worker makes these two calls as it sleeps and wakes.
    mapped = engine.cache.physical_bytes
    engine.cache.release_physical()
    assert (engine.gpu.torch_cap, engine.cache.physical_bytes) == (TOTAL, 0)
    engine.cache.recommit()
    assert (engine.gpu.torch_cap, engine.cache.physical_bytes) == (cap, mapped)
    assert engine.llm.reset_prefix_cache()
