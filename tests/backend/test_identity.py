"""The parts of the identity that need no engine: checksums, models' tensors and adapters' files."""

import os
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from vllm.config import KVTransferConfig
from vllm.lora import worker_manager
from vllm.lora.request import LoRARequest
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvtide.vllm._cache.adapters import Adapter, Adapters
from kvtide.vllm._identity import checksum as checksums
from kvtide.vllm._identity import settings
from kvtide.vllm._identity import worker as identity_worker
from kvtide.vllm._identity.checksum import checksum
from kvtide.vllm._identity.weights import UnknownWeightsError, digest_of
from kvtide.vllm._identity.worker import Part, parts_of_all_ranks
from kvtide.vllm._patches import patched
from kvtide.vllm._weights.loads import Loads

TILE = checksums._TILE


def random_bytes(size):
    generator = torch.Generator().manual_seed(size)
    return torch.randint(-128, 128, (size,), dtype=torch.int8, generator=generator)


# Checksums


@pytest.mark.parametrize(
    "dtype",
    "bool uint8 float4_e2m1fn_x2 float8_e4m3fn float8_e8m0fnu bfloat16 int32 complex128".split(),  # noqa: SIM905
)
def test_any_bit_of_any_dtype_changes_the_checksum(dtype):
    data = random_bytes(TILE + 64)
    tensor = data.view(getattr(torch, dtype)).view(2, -1).t()
    seen = [checksum(tensor)]
    assert checksum(tensor) == seen[0]
    for position in (0, TILE - 1, TILE + 63):
        data[position] ^= 1
        seen.append(checksum(tensor))
    assert len(set(seen)) == 4


def test_the_same_values_in_another_order_or_shape_have_another_checksum():
    rows = random_bytes(TILE).view(32, -1)
    others = rows, rows.flip(0), rows.flip(1), rows.view(64, -1), rows.view(torch.uint8), -rows
    assert len(set(map(checksum, others))) == len(others)


def test_the_sums_are_exact_even_for_the_largest_bytes():
    rows, keys = random_bytes(TILE).view(32, -1), checksums._keys(torch.device("cpu"))
    rows[0], rows[1] = -128, torch.where(keys[:, 0] < 0, -128, 127)
    assert torch.equal(torch._int_mm(rows, keys).double(), rows.double() @ keys.double())


@pytest.mark.parametrize(
    "view",
    [
        lambda data: data,
        lambda data: data[1:],
        lambda data: data[::3],
        lambda data: data.view(1, 4, -1)[:, :, :-5],
        lambda data: data[:100].expand(50, 100),
        lambda data: data[7],
        lambda data: data[:0],
    ],
)
def test_small_pieces_have_all_of_a_tensor_in_order(view, monkeypatch):
    monkeypatch.setattr(checksums, "_MAX_IN_PLACE", 1024)
    monkeypatch.setattr(checksums, "_MAX_COPY", 256)
    tensor = view(random_bytes(4000))
    pieces = list(checksums._pieces(tensor))
    assert all(len(piece) <= 1024 and piece.data_ptr() % 16 == 0 for piece in pieces)
    assert [byte for piece in pieces for byte in piece.tolist()] == tensor.flatten().tolist()


# A model's tensors


def layer_like_vllms():
    layer = nn.Linear(4, 4)
    layer.register_buffer("_k_scale", torch.tensor(1.0))
    layer.register_buffer("cos_sin_cache", torch.ones(4), persistent=False)
    layer.register_buffer("topk_indices_buffer", torch.ones(4), persistent=False)
    layer.kv_cache, layer.lora_a_stacked = torch.ones(4), (torch.ones(4),)
    layer._transformed_l1_weights = (torch.ones(4, 4), torch.ones(4))
    scale = SimpleNamespace(storage=SimpleNamespace(data=torch.ones(4)))
    layer.quant_method = SimpleNamespace(w2_precision_config=SimpleNamespace(weight_scale=scale))
    return layer


@pytest.mark.parametrize(
    ("tensor", "counts"),
    [
        (lambda layer: layer.bias, True),
        (lambda layer: layer._k_scale, True),
        (lambda layer: layer.cos_sin_cache, True),
        (lambda layer: layer._transformed_l1_weights[1], True),
        (lambda layer: layer.quant_method.w2_precision_config.weight_scale.storage.data, True),
        (lambda layer: layer.topk_indices_buffer, False),
        (lambda layer: layer.kv_cache, False),
        (lambda layer: layer.lora_a_stacked[0], False),
    ],
)
def test_weights_count_wherever_a_layer_keeps_them_and_scratch_does_not(tensor, counts):
    model = nn.Sequential(layer_like_vllms())
    before = digest_of(model)
    tensor(model[0]).data.add_(1)
    assert (digest_of(model) != before) == counts


@pytest.mark.parametrize("weight", [torch.empty(0), torch.empty(4, 4, device="meta")])
def test_a_model_whose_weights_cannot_be_read_has_no_digest(weight):
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].weight = nn.Parameter(weight)
    with pytest.raises(UnknownWeightsError, match=r"0\.weight"):
        digest_of(model)


def test_a_models_own_code_counts_and_its_path_does_not(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    names = {"remote_one": 1, "remote_copy": 1, "remote_other": 2}
    for name, factor in names.items():
        source = f"import torch\nclass Net(torch.nn.Module):\n    factor = {factor}\n"
        (tmp_path / f"{name}.py").write_text(source)
    one, copy, other = (digest_of(__import__(name).Net()) for name in names)
    assert one == copy != other


# Settings


def test_the_settings_have_what_changes_bytes_and_not_names_or_sizes(configure):
    config = configure()
    before = settings.of_engine(config)
    made_up = KVTransferConfig(kv_connector="DecodeBenchConnector", kv_role="kv_both")
    for section, field, value, counts in [
        (config.model_config, "dtype", torch.float16, True),
        (config.model_config.hf_config, "rms_norm_eps", 0.5, True),
        (config.cache_config, "cache_dtype", "fp8", True),
        (config.cache_config, "kv_cache_layout", "another", True),
        (config.cache_config, "prefix_caching_hash_algo", "sha256_cbor", True),
        (config.parallel_config, "tensor_parallel_size", 2, True),
        (config, "kv_transfer_config", made_up, True),
        (config, "additional_config", {"decode_backend": "latency_specialized"}, True),
        (config, "additional_config", {"kv_cache_backend_config": {"host": "1GiB"}}, False),
        (config.parallel_config, "data_parallel_index", 1, False),
        (config.model_config, "served_model_name", "another", False),
        (config.cache_config, "num_gpu_blocks", 7, False),
    ]:
        with patched(section, field, value):
            assert (settings.of_engine(config) != before) == counts, field


def test_how_images_are_processed_counts(tmp_path):
    model = SimpleNamespace(is_multimodal_model=True, model=str(tmp_path), revision=None)
    (tmp_path / "preprocessor_config.json").write_text('{"max_pixels": 100}')
    assert {"max_pixels": 100} in settings._processor_files(model)


def worker_settings(config, model):
    config.model_config.model, config.model_config.trust_remote_code = str(model), True
    runner = SimpleNamespace(kv_cache_config=KVCacheConfig(1, [], []))
    worker = SimpleNamespace(vllm_config=config, model_runner=runner, device=torch.device("cpu"))
    return settings.of_worker(worker)


def test_remote_code_counts_also_where_it_defines_no_layer(configure, tmp_path):
    means, config = {"one": 0.5, "copy": 0.5, "other": 0.4}, configure()
    for folder, mean in means.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "image_processing.py").write_text(f"MEAN = {mean}")
    one, copy, other = (worker_settings(config, tmp_path / folder) for folder in means)
    assert one == copy != other


def test_remote_code_that_cannot_be_fetched_has_no_identity(configure, monkeypatch):
    config = configure()
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "true")
    with pytest.raises(UnknownWeightsError, match="from a local folder"):
        worker_settings(config, "org/model")


# Ranks that share experts


@pytest.mark.parametrize("kind", ["tcp", "file"])
def test_a_rank_with_no_disk_tier_costs_the_others_theirs_and_blocks_none(
    kind, monkeypatch, tmp_path
):
    if kind == "tcp":
        store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    else:
        store = torch.distributed.FileStore(str(tmp_path / "store"))
    group = SimpleNamespace(world_size=2, cpu_group=SimpleNamespace(get_group_store=lambda: store))
    monkeypatch.setattr(identity_worker, "get_dp_group", lambda: group)
    monkeypatch.setattr(identity_worker, "_WAIT_FOR_RANKS", timedelta(milliseconds=20))

    group.rank_in_group = 1
    (alone,) = parts_of_all_ranks(None, [Part("second")])
    assert alone.digest is None
    assert "ranks [0]" in alone.why_unknown
    group.rank_in_group = 0
    assert parts_of_all_ranks(None, [Part("first")]) == [Part("first"), Part("second")]


# Adapters


class Worker:
    def __init__(self, folder):
        self.file, self.lora = folder / "adapter_model.bin", LoRARequest("policy", 1, str(folder))
        self._loads = Loads(SimpleNamespace(list_adapters=lambda: {1}))
        self._loads.reads_contents = True

    def load(self, content, meanwhile=lambda: None):
        def stock(lora):
            worker_manager.get_adapter_absolute_path(lora.lora_path)
            meanwhile()

        self.file.write_bytes(content)
        self._loads._load_adapter(stock, self.lora)
        return self._loads.take_report().contents

    def digest(self, *args):
        return self.load(*args)[Adapter.of(self.lora)].digest


def test_a_restart_knows_an_adapter_by_its_content(tmp_path):
    old, same, new = (Worker(tmp_path).digest(content) for content in (b"old", b"old", b"new"))
    assert old == same != new
    assert None not in (old, new)


def test_an_adapter_that_is_written_during_its_load_is_unknown(tmp_path):
    worker = Worker(tmp_path)
    assert worker.digest(b"old", lambda: os.truncate(worker.file, 1)) is None


def test_a_report_that_overtakes_another_is_a_change_and_stays_in_force(tmp_path):
    worker, adapters = Worker(tmp_path), Adapters()
    first, second, third = map(worker.load, (b"1", b"22", b"333"))
    adapter = Adapter.of(worker.lora)
    changed = list(map(adapters.update_contents, (first, third, second)))
    assert changed == [set(), {adapter}, set()]
    assert adapters.digest_of(adapters.number(adapter)) == third[adapter].digest
