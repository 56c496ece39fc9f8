"""How an elastic worker finds its GPU, and what it is charged for. The GPU is `fake_gpu`'s."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from vllm.config import MultiModalConfig, ParallelConfig, VllmConfig
from vllm.platforms import Platform, current_platform, interface

from kvtide._elastic.client import DeviceClient
from kvtide._native import Account
from kvtide.vllm import _config_checks, _install
from kvtide.vllm._elastic import device, estimates, worker
from support import fake_gpu
from support.bare_scheduler import engine_config
from support.fake_gpu import GIB, TOTAL, uuid_of

CONTEXT, NCCL, WEIGHTS = GIB // 2, 3 * GIB // 2, 18 * GIB
# Torch's reservation grows by 2 GiB in a step, and vLLM's least margin is 1 GiB.
HEADROOM = 3 * GIB
OVERHEAD = CONTEXT + NCCL + WEIGHTS + HEADROOM


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return fake_gpu.build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def gpu(monkeypatch, driver):
    return fake_gpu.FakeGpu().install(monkeypatch, driver)


@pytest.fixture
def start(gpu, ledger, monkeypatch):
    """Takes a worker through its start. Returns its measurement, and torch's cap."""
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    def start(while_ranks_meet=None, multimodal=None, while_loading=lambda: None):
        def init_device():
            gpu.taken["context"] = CONTEXT
            gpu_worker.init_distributed_environment()
            gpu.taken["nccl"] = NCCL
            new.init_free_memory, new.init_snapshot = (
                gpu.free,
                SimpleNamespace(free_memory=gpu.free),
            )

        def load_model():
            gpu.taken.update({"weights": WEIGHTS, "torch's cache": 5 * GIB})
            runner.model_memory_usage = WEIGHTS + 5 * GIB
            while_loading()

        caps = []
        cache = SimpleNamespace(
            physical_bytes=0,
            reserved_headroom_bytes=GIB,
            torch_reserve_growth_bytes=2 * GIB,
            set_torch_memory_limit=caps.append,
        )
        config = SimpleNamespace(
            additional_config={},
            parallel_config=ParallelConfig(tensor_parallel_size=2 if while_ranks_meet else 1),
            model_config=SimpleNamespace(served_model_name="new", multimodal_config=multimodal),
        )
        runner = GPUModelRunner.__new__(GPUModelRunner)
        vars(runner).update(extensible_kv_cache=cache, device=torch.device("cuda", 0))
        new = SimpleNamespace(
            vllm_config=config,
            model_runner=runner,
            init_device=init_device,
            determine_available_memory=None,
            **dict.fromkeys(("extend_kv_cache", "sleep", "wake_up", "discard")),
            **dict.fromkeys(("compile_or_warm_up_model", "reload_weights")),
            **dict.fromkeys(("start_weight_update", "start_draft_weight_update")),
            load_model=load_model,
            shutdown=lambda: None,
        )
        monkeypatch.setattr(
            DeviceClient, "rejoin_with_ranks", lambda *_: gpu.taken.update(while_ranks_meet)
        )
        new.worker = new
        _install._hook_elastic_worker(new)
        new.init_device()
        new.load_model()
        measurement = new.kvtide_elastic.device.measure_and_cap(new)
        start.worker = new
        new.shutdown()
        return measurement, *caps

    monkeypatch.setattr(gpu_worker, "init_distributed_environment", lambda: None)
    monkeypatch.setattr(estimates, "weight_bytes", lambda _: None)
    monkeypatch.setattr(estimates, "start_bytes", lambda *_: 25 * GIB)
    monkeypatch.setattr(worker, "device_of", lambda _: device.Gpu(0))
    monkeypatch.setattr(worker._arena, "self_test", lambda _: None)
    return start


@pytest.mark.parametrize("neighbour", [0, 21 * GIB], ids=["first", "second"])
def test_overhead_and_torchs_cap_are_the_same_beside_a_neighbour(gpu, start, neighbour):
    gpu.taken["neighbour"] = neighbour
    assert start() == ((OVERHEAD, TOTAL - neighbour), WEIGHTS + HEADROOM - GIB // 2)


@pytest.mark.parametrize("change", ["grows", "shrinks", "wakes"])
def test_what_a_neighbour_does_while_the_weights_load_is_not_charged(gpu, start, change):
    def while_loading():
        if change == "grows":
            assert neighbour.charge(3 * GIB)
        elif change == "shrinks":
            neighbour.credit(3 * GIB)
        else:
            # It takes back more than it uses yet.
            assert neighbour.try_wake(1)
        gpu.taken["neighbour"] += -3 * GIB if change == "shrinks" else 3 * GIB

    neighbour = Account(f"GPU-{uuid_of(0)}", "default", "neighbour", None)
    neighbour.set_quota(0, TOTAL, 5 * GIB, TOTAL, lendable=5 * GIB)
    neighbour.lend(5 * GIB)
    assert neighbour.charge(4 * GIB)
    gpu.taken["neighbour"] = 4 * GIB
    assert start(while_loading=while_loading)[0].overhead == OVERHEAD


def test_sleep_lends_the_weights_and_the_headroom_that_torch_does_not_use(gpu, start, monkeypatch):
    offloaded = WEIGHTS - GIB
    allocator = SimpleNamespace(get_current_usage=lambda: offloaded)
    monkeypatch.setattr("vllm.device_allocator.get_mem_allocator_instance", lambda: allocator)
    (overhead, _), _ = start()
    lendable = partial(start.worker.kvtide_elastic.device.lendable_bytes, start.worker)
    # What stays is the context, NCCL's buffers, torch's own and vLLM's reserve outside torch.
    assert overhead - lendable() == CONTEXT + NCCL + GIB + GIB // 2
    gpu.taken["torch's cache"] = GIB // 4
    assert overhead - lendable() == CONTEXT + NCCL + GIB + GIB // 2 + GIB // 4


@pytest.mark.parametrize("change", [-10 * GIB, 10 * GIB])
def test_what_neighbours_do_while_the_ranks_meet_is_not_charged(gpu, start, change):
    gpu.taken["neighbour"] = 20 * GIB
    measured, _ = start(while_ranks_meet={"neighbour": change})
    assert measured == (OVERHEAD, TOTAL - 20 * GIB - change)


def test_a_communicator_made_while_the_ranks_meet_is_allowed_for(start, monkeypatch):
    monkeypatch.setenv("VLLM_DISTRIBUTED_USE_SPLIT_GROUP", "1")
    measured, _ = start(while_ranks_meet={"world group": GIB // 2})
    assert measured == (OVERHEAD + GIB, TOTAL)


def test_memory_for_decoding_video_is_charged_and_kept_from_torch(start):
    measured, cap = start(multimodal=MultiModalConfig(mm_ipc_gpu_memory_gb=4))
    assert (measured.overhead, cap) == (OVERHEAD + 4 * GIB, WEIGHTS + HEADROOM - GIB // 2)


def test_a_mig_slices_context_is_measured_on_the_slice(gpu, start):
    gpu.nvml_name = f"MIG-{uuid_of(0)}"
    assert start()[0] == (OVERHEAD, TOTAL)


@pytest.mark.parametrize("nvml_name", [None, "another GPU"], ids=["no NVML", "not in NVML"])
def test_a_context_that_cannot_be_measured_is_allowed_for(gpu, start, nvml_name):
    gpu.nvml_name = nvml_name
    assert start()[0] == (OVERHEAD - CONTEXT + GIB, TOTAL)


@pytest.fixture
def find(gpu, monkeypatch):
    """Finds a worker's device on a platform that, like one with no NVML, knows no UUID."""

    class Gpus(Platform):
        device_control_env_var = "CUDA_VISIBLE_DEVICES"
        is_cpu = staticmethod(lambda: False)

    def find(local_rank, **settings):
        parallel = ParallelConfig(tensor_parallel_size=2)
        vars(parallel).update(settings)
        config = SimpleNamespace(parallel_config=parallel)
        return device.device_of(SimpleNamespace(vllm_config=config, local_rank=local_rank))

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,8")
    monkeypatch.setattr(interface, "_assigned_physical_gpu_ids", None)
    monkeypatch.setattr(device, "current_platform", Gpus)
    return find


@pytest.mark.parametrize(
    ("settings", "local_rank", "ordinal"),
    [
        ({}, 1, 1),
        ({"data_parallel_rank_local": 1}, 1, 3),
        ({"assigned_physical_gpu_ids": [7, 4]}, 1, 0),
        ({"assigned_physical_gpu_ids": [6], "distributed_executor_backend": "ray"}, 0, 2),
    ],
    ids=["tensor parallel", "data parallel", "--device-ids", "ray"],
)
def test_the_driver_names_and_sizes_a_workers_gpu_or_slice(find, settings, local_rank, ordinal):
    found = find(local_rank, **settings)
    assert (found.name, found.total_bytes) == (f"GPU-{uuid_of(ordinal)}", TOTAL - ordinal * GIB)


def test_a_gpu_that_the_driver_does_not_know_is_refused(find):
    with pytest.raises(ValueError, match=r"elastic: cuda:4 .*cuDeviceGet failed .* error 101"):
        find(fake_gpu.NUM_DEVICES)


def test_a_gpu_without_virtual_memory_is_refused_before_it_is_touched(find, monkeypatch):
    def page_size(_):
        raise OSError("CUDA's virtual memory is not available")

    monkeypatch.setattr(device, "page_size", page_size)
    with pytest.raises(ValueError, match=r"cannot be elastic: cuda:0 .*virtual memory"):
        find(0)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kv-cache-memory-bytes", "1G"], '--kv-cache-memory-bytes turns off .*"max"'),
        (["--num-gpu-blocks-override", "64"], '--num-gpu-blocks-override turns off .*"max"'),
        (["--no-enable-extensible-kv-cache"], "--no-enable-extensible-kv-cache"),
    ],
)
def test_a_gpu_without_the_extensible_cache_is_refused_as_its_config_is_built(
    configure, monkeypatch, flags, cause
):
    def resolve(config, stock=VllmConfig._resolve_extensible_kv_cache):
        with monkeypatch.context() as briefly:
            briefly.setattr(type(current_platform), "is_cuda_alike", lambda _: True)
            stock(config)

    def build(memory, *more):
        options = json.dumps({"memory": memory})
        configure("--kv-cache-backend", "kvtide", "--kv-cache-backend-config", options, *more)

    build("elastic", *flags)  # The host does without it.
    monkeypatch.setattr(VllmConfig, "_resolve_extensible_kv_cache", resolve)
    monkeypatch.setattr(_config_checks, "current_platform", SimpleNamespace(is_cuda=lambda: True))
    build("elastic")
    build("fixed", *flags)
    with pytest.raises(ValueError, match=f"cannot be elastic: .*{cause}"):
        build("elastic", *flags)


def test_an_encoder_with_no_kv_cache_is_refused_by_its_config():
    config = engine_config("kvtide")
    config.additional_config["kv_cache_backend_config"] = {"memory": "elastic"}
    config.model_config.multimodal_config = MultiModalConfig(mm_encoder_only=True)
    with pytest.raises(ValueError, match="cannot be elastic: under --mm-encoder-only"):
        _config_checks.require_supported_config(config)


@pytest.mark.parametrize(
    ("tensors", "cause"), [([], "the model has no KV cache"), (["a"], "extensible KV cache is off")]
)
def test_what_only_a_loaded_model_shows_is_refused_before_the_cache_is_made(gpu, tensors, cause):
    config = SimpleNamespace(kv_cache_tensors=tensors)
    hooks = worker.WorkerHooks(None)
    hooks.device = device.Gpu(0)
    with pytest.raises(ValueError, match=f"cannot be elastic: .*{cause}"):
        hooks.initialize_kv_cache(pytest.fail, config)
