"""What a starting worker expects to take of its device, and the pool that it ends with."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from kvtide._elastic.client import DeviceClient, SharingOptions
from kvtide._native import Account
from kvtide.vllm._elastic import estimates
from kvtide.vllm._elastic.worker import WorkerHooks
from support.bare_scheduler import engine_config


@pytest.fixture
def config(tmp_path):
    config = engine_config("kvtide")
    config.model_config.model, config.model_config.dtype = str(tmp_path), torch.bfloat16
    return config


def test_weights_are_counted_as_they_will_be_loaded(config, tmp_path):
    tensors = {"cast": torch.zeros(10, 10), "quantized": torch.zeros(50, dtype=torch.int32)}
    save_file(tensors, tmp_path / "model.safetensors")
    assert estimates.weight_bytes(config) == 100 * 2 + 50 * 4
    config.parallel_config.tensor_parallel_size = 2
    assert estimates.weight_bytes(config) == 200
    config.load_config.load_format = "runai_streamer"
    assert estimates.weight_bytes(config) is None


@pytest.mark.parametrize("contents", [None, b"", b"\x02\0\0\0\0\0\0\0no"])
def test_a_checkpoint_that_cannot_be_read_gives_no_figure(config, tmp_path, contents):
    if contents is not None:
        (tmp_path / "model.safetensors").write_bytes(contents)
    assert estimates.start_bytes(config, estimates.weight_bytes(config)) is None


@pytest.mark.usefixtures("ledger")
def test_the_pool_has_addresses_for_what_neighbours_could_give_up():
    neighbour = Account("gpu", "default", "neighbour", None)
    neighbour.set_quota(0, 1000, 300, 1000, lendable=200)
    assert neighbour.charge(400)
    hooks = WorkerHooks(None)
    hooks.client = DeviceClient("engine", SharingOptions(), "gpu", 1000)
    for capacity, expected in (100, 5 + 60), (50, 50):
        cache = SimpleNamespace(bytes_per_block=10, capacity_blocks=capacity)
        assert hooks.measure_kv_cache_blocks(lambda _: 5, cache) == expected
