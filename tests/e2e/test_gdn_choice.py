"""The choice of the Gated DeltaNet kernels, and the settings that other tests' engines lack."""

import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import triton.runtime.interpreter
from vllm import LLM, EngineArgs
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm.third_party.flash_linear_attention.ops import layernorm_guard

from kvtide import kernels
from kvtide.kernels import _check, _recurrence
from kvtide.vllm._gdn import choice
from support import tiny_models
from support.oracle.connector import CheckedConnector, transfer_config
from support.reference_model import ReferenceModel, greedy_params
from support.vllm_releases import needs_0_36

MTP = {"method": "mtp", "num_speculative_tokens": 3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(tiny_models.save_gated_delta_net(tmp_path_factory.mktemp("model"), key_heads=1))


@pytest.fixture(scope="module")
def expected(model):
    text = random.Random(0).choices(range(tiny_models.VOCABULARY), k=200)
    return ReferenceModel(model, text, tolerance=1e-4)


@pytest.fixture
def messages(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    seen = []
    for level in ("info", "warning"):
        monkeypatch.setattr(choice.logger, level, lambda text, *it: seen.append(text % it))
    return seen


@pytest.fixture
def broken_kernel(monkeypatch):
    def recur(*operands):
        kernels.recur(*operands)
        operands[-1].mul_(1.01)

    monkeypatch.setattr(_check, "recur", recur)


def arguments(model, gdn, **options):
    return {
        "model": model,
        "skip_tokenizer_init": True,
        "max_model_len": 96,
        "max_num_seqs": 2,
        "num_gpu_blocks_override": 64,
        "speculative_config": dict(MTP),
        "additional_config": {
            "kv_cache_backend": "kvtide",
            "kv_cache_backend_config": {"gdn": gdn},
        },
        **options,
    }


@contextmanager
def running(*args, **options):
    llm = LLM(**arguments(*args, **options))
    try:
        yield llm, llm.llm_engine.engine_core.engine_core
    finally:
        llm.llm_engine.engine_core.shutdown()


def states_held(core):
    groups = core.scheduler.kv_cache_manager.layout.groups
    return {group.max_blocks_per_request for group in groups if group.kind.name != "full attention"}


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels in the Gated DeltaNet layers, in the order of their launches."""
    names, launch = [], triton.runtime.interpreter.GridExecutor.__call__

    def counted(executor, *args, **kwargs):
        if executor.fn.__name__ in ("_convolve", "_recur", "_commit", "layer_norm_fwd_kernel"):
            names.append(executor.fn.__name__)
        return launch(executor, *args, **kwargs)

    monkeypatch.setattr(triton.runtime.interpreter.GridExecutor, "__call__", counted)
    return names


def test_with_no_prefix_caching_a_request_has_one_state(model, expected, messages, launches):
    with running(model, "kvtide", enable_prefix_caching=False) as (llm, core):
        assert states_held(core) == {1}
        assert "kvtide's kernels verify the drafts" in messages[0]
        engine, outputs = llm.llm_engine, []
        engine.add_request("a", {"prompt_token_ids": expected.prompt(0, 9)}, greedy_params(14))
        outputs += engine.step() + engine.step()
        engine.add_request("b", {"prompt_token_ids": expected.prompt(50, 20)}, greedy_params(6))
        launches.clear()
        outputs += engine.step()
        # That batch was mixed. Each of three layers took two launches for its drafts.
        assert launches == ["_convolve", "_recur"] * 3
        while engine.has_unfinished_requests():
            outputs += engine.step()
    first, second = (output for output in outputs if output.finished)
    expected.assert_output_agrees(first)
    expected.assert_output_agrees(second)


@pytest.fixture
def fused_path(monkeypatch):
    """vLLM's layers take the path that they take on a GPU in bfloat16, here in float32."""

    class Torch:
        def __getattr__(self, name):
            return getattr(torch, "float32" if name == "bfloat16" else name)

    def init(layer, *args, **kwargs):
        stock_init(layer, *args, **kwargs)
        layer.gdn_decode_kernel, layer.enable_fused_gdn_spec_decode = "cuda", True

    stock_init = qwen_gdn_linear_attn.QwenGatedDeltaNetAttention.__init__
    monkeypatch.setattr(qwen_gdn_linear_attn.QwenGatedDeltaNetAttention, "__init__", init)
    monkeypatch.setattr(qwen_gdn_linear_attn, "torch", Torch())
    monkeypatch.setattr(qwen_gdn_linear_attn, "supports_fused_mtp_decode", lambda: True)
    monkeypatch.setattr(layernorm_guard, "num_compute_units", lambda device: 1)


@pytest.mark.usefixtures("fused_path", "messages")
def test_the_gated_norm_stays_fused_where_vllm_fuses_it(model, expected, launches):
    with running(model, "kvtide", async_scheduling=False) as (llm, _):
        engine = llm.llm_engine
        engine.add_request("a", {"prompt_token_ids": expected.prompt(0, 9)}, greedy_params(14))
        outputs = engine.step()
        launches.clear()
        with mock.patch.object(_recurrence, "_plan", wraps=_recurrence._plan) as plan:
            outputs += engine.step()
        assert launches == [*("_convolve", "_recur") * 3, "_commit"]
        assert plan.call_count == 1  # The other two layers reuse the first one's launch.

        engine.add_request("b", {"prompt_token_ids": expected.prompt(50, 9)}, greedy_params(6))
        launches.clear()
        outputs += engine.step()
        # Beside a prefill, vLLM's own kernel normalises the whole batch.
        assert launches == [*("_convolve", "_recur", "layer_norm_fwd_kernel") * 3, "_commit"]
        while engine.has_unfinished_requests():
            outputs += engine.step()
    first, second = (output for output in outputs if output.finished)
    expected.assert_output_agrees(first)
    expected.assert_output_agrees(second)


class IdleConnector(CheckedConnector):
    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = lambda *_, **__: None


def test_a_connector_finds_whole_states_after_every_step(model, expected, messages, monkeypatch):
    monkeypatch.setattr("support.oracle.connector.CheckedConnector", IdleConnector)
    options = {"kv_transfer_config": transfer_config("fail"), "async_scheduling": False}
    with running(model, "auto", **options) as (llm, core):
        engine, prompt = llm.llm_engine, expected.prompt(100, 27)
        runner = core.model_executor.driver_worker.model_runner
        layer = runner.model_state._layers[0]
        group = next(
            number
            for number, group in enumerate(core.scheduler.kv_cache_config.kv_cache_groups)
            if layer.prefix in group.layer_names
        )
        engine.add_request("a", {"prompt_token_ids": prompt}, greedy_params(16))
        lengths = []
        while not (outputs := engine.step()) or not outputs[0].finished:
            (request,) = core.scheduler.running
            lengths.append(request.num_computed_tokens)
            tokens = torch.tensor([request.all_token_ids[: lengths[-1]]])
            cache = expected._model(tokens, use_cache=True).past_key_values
            column = int(runner.model_state._mamba_state_idx_gpu.max())
            block = core.scheduler.kv_cache_manager.get_block_ids(request.request_id)[group][column]
            wanted = cache.layers[0].recurrent_states[0][0].mT
            torch.testing.assert_close(layer.states.matrices[block], wanted, atol=1e-4, rtol=0)
    assert torch.tensor(lengths).diff().max() > 1
    expected.assert_output_agrees(outputs[0])


@pytest.mark.usefixtures("broken_kernel")
def test_auto_falls_back_if_the_check_fails(model, expected, messages):
    with running(model, "auto") as (llm, core):
        assert states_held(core) == {6}
        (output,) = llm.generate([expected.prompt(0, 9)], greedy_params(8), use_tqdm=False)
    expected.assert_output_agrees(output)
    message = messages[0]
    assert "leaves Gated DeltaNet to vLLM's kernels" in message
    assert "an output differs from the reference" in message


@pytest.mark.usefixtures("broken_kernel", "messages")
def test_kvtide_refuses_to_start_if_the_check_fails(model):
    with pytest.raises(ValueError, match="cannot run its Gated DeltaNet kernels: they failed"):
        LLM(**arguments(model, "kvtide"))


def test_pipeline_parallelism_is_refused_before_the_weights_load(model):
    with pytest.raises(ValueError, match="under pipeline parallelism"):
        EngineArgs(**arguments(model, "kvtide", pipeline_parallel_size=2)).create_engine_config()


def test_replayssm_is_refused_before_the_weights_load(model):
    """From vLLM 0.36 it takes drafts, and keeps its own log of them in the state's page."""
    config = EngineArgs(**arguments(model, "kvtide")).create_engine_config()
    config.cache_config.use_replayssm = True
    with pytest.raises(ValueError, match=r'--use-replayssm.* Set "gdn"'):
        choice.require_supported_config(config)


@needs_0_36
def test_an_engine_that_verifies_no_drafts_keeps_vllms_kernels(model):
    config = EngineArgs(**arguments(model, "kvtide")).create_engine_config()
    config.speculative_config.prefill_skip_draft_verification = True
    ranks = Ranks(None)
    choice.choose_kernels(config, ranks)
    assert ranks.calls == []


class Ranks:
    """An executor whose ranks give the answers that a test chooses."""

    def __init__(self, *reasons):
        self.answers = {"_has_layers": [True], "_probe": reasons, "_install": [0]}
        self.calls = []

    def collective_rpc(self, function):
        self.calls.append(function.__name__)
        return self.answers[function.__name__]


@pytest.mark.parametrize(
    ("options", "reasons", "is_cpu", "installs"),
    [
        ({}, [None, None], True, True),
        ({}, [None, "the second rank failed"], True, False),
        ({"pipeline_parallel_size": 2}, [None, None], True, False),
        ({}, [None, None], False, False),
    ],
)
def test_auto_needs_every_rank_and_the_cpu(model, monkeypatch, options, reasons, is_cpu, installs):
    config = EngineArgs(**arguments(model, "auto", **options)).create_engine_config()
    monkeypatch.setattr(choice._cpu, "is_requested", lambda: is_cpu)
    monkeypatch.setattr(choice.current_platform, "is_cuda", lambda: not is_cpu)
    ranks = Ranks(*reasons)
    choice.choose_kernels(config, ranks)
    assert ("_install" in ranks.calls) == installs
