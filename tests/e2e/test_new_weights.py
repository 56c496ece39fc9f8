"""Each way to change a real model's weights or adapters. Every answer must be a cold run's."""

import json
import random
import shutil
from itertools import count

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import LLM
from vllm.lora.request import LoRARequest

from kvtide.verify import _tiny
from kvtide.vllm._cache.adapters import Adapter
from kvtide.vllm._in_force import features_of
from support.reference_model import greedy_params
from support.vllm_releases import IS_0_35, needs_0_36

HIT = 32
_numbers = count(1)


class Trainee:
    def __init__(self, llm, folder, has_host):
        self.llm, self._folder, self.has_host = llm, folder, has_host
        self.engine = llm.llm_engine.engine_core.engine_core

    def new_weights(self):
        generator = torch.Generator().manual_seed(next(_numbers))
        weights = load_file(self._folder / "model.safetensors")
        for tensor in weights.values():
            if tensor.dim() > 1:
                tensor.normal_(0, 0.1, generator=generator)
        return weights

    def save_new_weights(self):
        save_file(self.new_weights(), self._folder / "model.safetensors", {"format": "pt"})

    def identity(self, lora=None):
        manager = self.engine.scheduler.kv_cache_manager
        number = lora and manager.adapters.number(Adapter.of(lora))
        return manager.identity.of(number) if self.has_host else None

    def features_off(self):
        return {feature.name for feature in features_of(self.engine.scheduler) if feature.cause}

    def ask(self, prompt, lora=None, salt=None):
        """The hit, and the answer's logprobs."""
        prompt = {"prompt_token_ids": prompt, **({"cache_salt": salt} if salt else {})}
        (output,) = self.llm.generate([prompt], greedy_params(1), lora_request=lora, use_tqdm=False)
        return output.num_cached_tokens, output.outputs[0].cumulative_logprob

    def cache_a_prompt(self, lora=None):
        """A new prompt and its answer. If there is a host tier, only that has the blocks."""
        prompt = random.Random(next(_numbers)).choices(range(_tiny.VOCABULARY), k=HIT + 2)
        _, answer = self.ask(prompt, lora)
        if self.has_host:
            self.engine.pause_scheduler("abort", True, False)
            self.engine.resume_scheduler()
            assert self.engine.scheduler.kv_cache_manager.host.core.stats.num_only_on_host >= 2
        return prompt, answer

    def flush_to_disk(self):
        self.engine.scheduler.kv_cache_manager.host.disk.core.flush()
        while self.engine.scheduler.has_requests() or self.engine.batch_queue:
            self.llm.llm_engine.step()

    def assert_starts_cold(self, prompt, old_answer, lora=None):
        hit, answer = self.ask(prompt, lora)
        cold_hit, cold_answer = self.ask(prompt, lora, salt=f"cold {next(_numbers)}")
        assert (hit, cold_hit, answer) == (0, 0, pytest.approx(cold_answer, abs=1e-5))
        assert answer != pytest.approx(old_answer, abs=1e-4), "the weights did not change"
        self.assert_hits(prompt, answer, lora)
        self.engine.scheduler.kv_cache_manager.check_integrity()

    def assert_hits(self, prompt, answer, lora=None):
        assert self.ask(prompt, lora) == (HIT, pytest.approx(answer, abs=1e-5))


@pytest.fixture(scope="module", params=["device", "tiers"])
def trainee(request, tmp_path_factory):
    folder = _tiny.save_dense(tmp_path_factory.mktemp("model"), head_dim=16)
    tiers = {"host": "8MiB", "disk": "16MiB", "disk_path": str(tmp_path_factory.mktemp("disk"))}
    options = tiers if request.param == "tiers" else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        llm = LLM(
            str(folder),
            additional_config={
                "kv_cache_backend": "kvtide",
                "kv_cache_backend_config": options,
            },
            skip_tokenizer_init=True,
            max_model_len=64,
            max_num_seqs=2,
            max_num_batched_tokens=64,
            num_gpu_blocks_override=64,
            enable_sleep_mode=True,
            enable_lora=True,
            max_lora_rank=8,
            lora_target_modules=["qkv_proj"],
            # The other backends need a GPU.
            weight_transfer_config=None if IS_0_35 else {"backend": "inproc"},
        )
        yield Trainee(llm, folder, has_host=bool(options))
        llm.llm_engine.engine_core.shutdown()


# The model's own weights


def reload(trainee):
    trainee.save_new_weights()
    trainee.llm.collective_rpc("reload_weights")


def transfer(trainee):
    trainee.llm.init_weight_transfer_engine({"init_info": {}})
    trainee.llm.start_weight_update()
    trainee.llm.update_weights({"update_info": {"weights": trainee.new_weights().items()}})
    trainee.llm.finish_weight_update()


def negate_values(model):
    for name, parameter in model.named_parameters():
        if "layers.0" in name and "qkv_proj" in name:
            parameter.data.neg_()


def apply_function(trainee):
    trainee.llm.apply_model(negate_values)


def sleep_and_write_in_place(trainee):
    """A trainer in the engine's process makes no call after the sleep."""
    trainee.llm.sleep(level=2, reset_connector=False)
    trainee.llm.wake_up()
    negate_values(trainee.engine.model_executor.driver_worker.get_model())


def reload_in_a_sleep_of_level_0(trainee):
    trainee.llm.sleep(level=0)
    reload(trainee)
    trainee.llm.wake_up(["scheduling"])


def reload_after_a_pause(trainee):
    trainee.engine.pause_scheduler("keep", False)
    trainee.engine.resume_scheduler()
    reload(trainee)


@pytest.mark.parametrize(
    "change",
    [
        reload,
        pytest.param(transfer, marks=needs_0_36),
        apply_function,
        sleep_and_write_in_place,
        reload_in_a_sleep_of_level_0,
        reload_after_a_pause,
    ],
)
def test_new_weights_start_cold(trainee, change):
    cached, before = trainee.cache_a_prompt(), trainee.identity()
    change(trainee)
    assert trainee.identity() is None
    assert "disk_tier" not in trainee.features_off()
    trainee.assert_starts_cold(*cached)
    assert not trainee.has_host or trainee.identity() not in (before, None)


def test_the_identity_follows_a_write_that_only_a_reset_or_a_pause_reveals(trainee):
    if not trainee.has_host:
        pytest.skip("only an engine with a disk tier has an identity")
    model = trainee.engine.model_executor.driver_worker.get_model()
    cached, before = trainee.cache_a_prompt(), trainee.identity()
    trainee.llm.sleep(level=1, reset_connector=False)
    trainee.llm.wake_up()
    negate_values(model)
    trainee.assert_starts_cold(*cached)
    assert trainee.identity() not in (before, None)
    negate_values(model)
    trainee.llm.reset_prefix_cache()
    trainee.assert_hits(*trainee.cache_a_prompt())
    assert trainee.identity() == before


def negate_first_layers_output(model):
    layer = model.model.layers[0].mlp
    return layer.register_forward_hook(lambda layer, inputs, output: -output)


def test_a_hook_that_changes_no_weight_starts_cold_on_the_disk_too(trainee):
    cached = trainee.cache_a_prompt()
    if trainee.has_host:
        trainee.flush_to_disk()
    (hook,) = trainee.llm.apply_model(negate_first_layers_output)
    try:
        trainee.assert_starts_cold(*cached)
        assert ("disk_sharing" in trainee.features_off()) == trainee.has_host
    finally:
        trainee.llm.apply_model(lambda model: hook.remove())


def test_a_call_that_only_reads_leaves_the_cache(trainee):
    cached = trainee.cache_a_prompt()
    trainee.llm.collective_rpc("get_model_inspection")
    trainee.assert_hits(*cached)


def test_a_pause_that_keeps_the_cache_keeps_it_on_the_device_only(trainee):
    prompt, _ = trainee.cache_a_prompt()
    assert trainee.ask(prompt)[0] == HIT
    trainee.engine.pause_scheduler("keep", False)
    reload(trainee)
    trainee.engine.resume_scheduler()
    hit, answer = trainee.ask(prompt)
    assert hit == HIT
    trainee.llm.sleep(level=1, reset_connector=False)
    trainee.llm.wake_up()
    trainee.assert_starts_cold(prompt, answer)


# Adapters


def save_adapter(folder):
    generator, weights = torch.Generator().manual_seed(next(_numbers)), {}
    for half, shape in (("A", (8, 64)), ("B", (32, 8))):
        name = f"base_model.model.model.layers.0.self_attn.v_proj.lora_{half}.weight"
        weights[name] = 0.3 * torch.randn(shape, generator=generator)
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest(folder.name, next(_numbers), str(folder))


def in_place(lora):
    return LoRARequest(lora.name, lora.adapter_id, lora.path, load_inplace=True)


def load_in_place(engine, lora):
    engine.add_lora(in_place(lora))
    return lora


def load_with_a_new_id(engine, lora):
    engine.add_lora(lora := LoRARequest(lora.name, next(_numbers), lora.path))
    return lora


def remove(engine, lora):
    engine.remove_lora(lora.adapter_id)
    return lora


def flag_the_request(engine, lora):
    return in_place(lora)


@pytest.mark.parametrize("load", [load_in_place, load_with_a_new_id, remove, flag_the_request])
def test_a_new_adapter_starts_cold_and_the_base_model_hits(trainee, load, tmp_path):
    lora = save_adapter(tmp_path / "policy")
    cached, of_base = trainee.cache_a_prompt(lora), trainee.cache_a_prompt()
    before = trainee.identity(lora), trainee.identity()
    save_adapter(tmp_path / "policy")
    trainee.assert_starts_cold(*cached, load(trainee.llm.llm_engine, lora))
    trainee.assert_hits(*of_base)
    assert trainee.identity() == before[1]
    assert not trainee.has_host or len({*before, trainee.identity(lora), None}) == 4


def test_an_adapter_is_unknown_until_its_load_and_after_a_call_that_may_write_to_it(
    trainee, tmp_path
):
    lora = save_adapter(tmp_path / "policy")
    reload(trainee)
    trainee.cache_a_prompt()
    assert trainee.identity(lora) is None
    trainee.cache_a_prompt(lora)
    known = trainee.identity(lora)
    assert (known is not None) == trainee.has_host
    trainee.llm.collective_rpc("reload_weights")
    trainee.cache_a_prompt(lora)
    assert trainee.identity(lora) is None
    load_in_place(trainee.llm.llm_engine, lora)
    assert trainee.identity(lora) == known


def test_the_disk_knows_an_adapter_by_its_content(trainee, tmp_path):
    if not trainee.has_host:
        pytest.skip("this engine has no disk tier")
    lora, engine = save_adapter(tmp_path / "policy"), trainee.llm.llm_engine
    shutil.copytree(tmp_path / "policy", tmp_path / "first")
    cached = trainee.cache_a_prompt(lora)
    trainee.flush_to_disk()
    assert trainee.llm.reset_prefix_cache()
    trainee.assert_hits(*cached, lora)

    save_adapter(tmp_path / "policy")
    trainee.assert_starts_cold(*cached, load_with_a_new_id(engine, lora))
    shutil.copytree(tmp_path / "first", tmp_path / "policy", dirs_exist_ok=True)
    trainee.assert_hits(*cached, load_with_a_new_id(engine, lora))


def test_adapters_that_displace_each_other_hit_until_their_files_change(trainee, tmp_path):
    """The worker has room for one adapter, and so reads each from its path again."""
    first, second = save_adapter(tmp_path / "first"), save_adapter(tmp_path / "second")
    of_first, of_second = trainee.cache_a_prompt(first), trainee.cache_a_prompt(second)
    save_adapter(tmp_path / "first")
    trainee.assert_starts_cold(*of_first, first)
    trainee.assert_hits(*of_second, second)
