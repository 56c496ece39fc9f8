"""Tiny models with Gated DeltaNet or sliding-window layers, against transformers."""

import random
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from vllm import LLM

from kvtide.vllm._cpu.attention import TorchAttentionBackend
from support import tiny_models
from support.reference_model import ReferenceModel, greedy_params


class Case(NamedTuple):
    save_model: Callable
    block_size: int
    options: dict
    kernels: str = "auto"


def gdn(num_blocks, kernels="auto", **options):
    options["num_gpu_blocks_override"] = num_blocks
    # The interpreter runs kvtide's kernels a head at a time.
    is_replayed = kernels == "auto" and "speculative_config" in options
    save = partial(tiny_models.save_gated_delta_net, key_heads=1 if is_replayed else 2)
    return Case(save, 32, options, kernels)


def window(num_blocks, **options):
    options["num_gpu_blocks_override"] = num_blocks
    return Case(tiny_models.save_sliding_window, 16, options)


MTP = {"method": "mtp", "num_speculative_tokens": 3}
NGRAM = MTP | {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}

# Each pool admits the four requests of the preemption test, and cannot hold them as they grow.
CASES = {
    "gdn": gdn(33),
    "gdn-partial": gdn(36, prefix_match_unit=8),
    "gdn-ngram": gdn(34, speculative_config=NGRAM),
    "gdn-mtp-async": gdn(26, speculative_config=MTP, prefix_match_unit=8, async_scheduling=True),
    "snapshots-ngram": gdn(64, "stock", speculative_config=NGRAM, prefix_match_unit=8),
    "snapshots-mtp-async": gdn(51, "stock", speculative_config=MTP, async_scheduling=True),
    "window": window(28),
    "window-dense-async": window(30, prefix_cache_retention_interval=16, async_scheduling=True),
}
# Each feature is in one of these. The others take minutes more, and are for `make test-long`.
USUAL_CASES = ("gdn", "gdn-mtp-async", "snapshots-ngram", "window-dense-async")
COMMON_OPTIONS = {
    "skip_tokenizer_init": True,
    "max_model_len": 160,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 96,
    "async_scheduling": False,
    "disable_log_stats": False,
}


class Engine:
    """Checks every answer, and records what each step ran."""

    def __init__(self, llm, reference):
        self.llm, self.reference, self.prompt = llm, reference, reference.prompt
        self.config = llm.llm_engine.vllm_config
        self.scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        self.steps, self.most_states = [], 0
        schedule = self.scheduler.schedule

        def recording_schedule(*args, **kwargs):
            self.steps.append(schedule(*args, **kwargs))
            self.most_states = max([self.most_states, *self._states_held()])
            return self.steps[-1]

        self.scheduler.schedule = recording_schedule

    def _states_held(self):
        manager = self.scheduler.kv_cache_manager
        for request in self.scheduler.running:
            rows = manager.get_block_ids(request.request_id)
            for row, group in zip(rows, manager.layout.groups, strict=True):
                yield sum(map(bool, row)) if group.kind.name == "state" else 0

    def generate(self, prompts, num_tokens):
        self.steps.clear()
        outputs = self.llm.generate(prompts, greedy_params(num_tokens), use_tqdm=False)
        for output in outputs:
            self.reference.assert_output_agrees(output)
        return outputs

    def hit(self, prompt):
        (output,) = self.generate([prompt], num_tokens=3)
        return output.num_cached_tokens

    def metric(self, name):
        (metric,) = (each for each in self.llm.get_metrics() if each.name == f"vllm:{name}")
        return metric


@pytest.fixture(
    scope="module",
    params=[it if it in USUAL_CASES else pytest.param(it, marks=pytest.mark.long) for it in CASES],
)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def started(case, tmp_path_factory):
    model = str(case.save_model(tmp_path_factory.mktemp("model")))
    text = random.Random(0).choices(range(tiny_models.VOCABULARY), k=2000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        # vLLM writes into what it is given.
        options = deepcopy(COMMON_OPTIONS | case.options)
        chosen = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": {"gdn": case.kernels}}
        llm = LLM(model, additional_config=chosen, **options)
    yield Engine(llm, ReferenceModel(model, text, tolerance=1e-4))
    llm.llm_engine.engine_core.shutdown()


@pytest.fixture
def engine(started, case):
    """A reset leaves old states in memory, so each test also takes text of its own."""
    assert started.llm.reset_prefix_cache()
    yield started
    started.scheduler.kv_cache_manager.check_integrity()
    assert started.most_states <= (6 if case.kernels == "stock" else 3)


def test_the_engine_is_as_the_case_means(engine, case):
    assert engine.config.cache_config.block_size == case.block_size
    assert len(engine.scheduler.kv_cache_config.kv_cache_groups) > 1
    assert engine.config.scheduler_config.async_scheduling == ("async_scheduling" in case.options)
    states = (
        it for it in engine.scheduler.kv_cache_manager.layout.groups if it.kind.name == "state"
    )
    assert all(it.max_blocks_per_request == (6 if case.kernels == "stock" else 3) for it in states)


def test_a_hit_on_what_a_prefill_kept_on_its_way(engine):
    prompt = engine.prompt(0, 85)
    assert engine.hit(prompt) == 0
    # No step ended at the hit, so a state there can only be a mid-prefill checkpoint.
    assert engine.steps[0].total_num_scheduled_tokens == len(prompt)
    expected = 64 if engine.config.cache_config.hash_block_size == 32 else 80
    assert engine.hit(prompt) == expected


def test_requests_that_fork_from_one_hit_leave_it_intact(engine, case):
    """Where the hit ends inside a block, each of them must write to a copy."""
    prompt = engine.prompt(100, 107)
    assert engine.hit(prompt) == 0
    expected = 104 if "prefix_match_unit" in case.options else 96
    forks = [prompt + engine.prompt(start, 9) for start in (220, 240)]
    outputs = engine.generate(forks, num_tokens=3)
    assert [output.num_cached_tokens for output in outputs] == [expected, expected]
    assert engine.hit(prompt) == expected


def test_a_shared_prefix_is_kept_once_it_is_seen_to_be_shared(engine):
    shared = engine.prompt(300, 70)
    hits = [engine.hit(shared + engine.prompt(start, 50)) for start in (400, 450, 500)]
    assert (hits[0], hits[2]) == (0, 64)


def test_the_next_turn_hits_what_decoding_wrote(engine):
    prompt = engine.prompt(600, 52)
    (output,) = engine.generate([prompt], num_tokens=16)
    answer = list(output.outputs[0].token_ids)
    assert engine.hit(prompt + answer + engine.prompt(700, 5)) == 64


def test_prefills_run_beside_decodes(engine):
    prompts = [engine.prompt(800, 28), engine.prompt(850, 140), engine.prompt(1000, 50)]
    engine.generate(prompts, num_tokens=8)
    decode_size = 1 + engine.config.num_speculative_tokens
    sizes = [step.num_scheduled_tokens.values() for step in engine.steps]
    assert any(decode_size in step and max(step) > 16 for step in sizes)


def test_repeats_are_merged(engine):
    before = engine.scheduler.kv_cache_manager.num_merged_blocks
    engine.generate([engine.prompt(1600, 13)] * 2, num_tokens=36)
    assert engine.scheduler.kv_cache_manager.num_merged_blocks > before


def test_a_prompt_of_one_token_joins_a_batch_of_decodes(engine):
    """vLLM pads it with drafts, which a first recurrent state cannot take back."""
    core, outputs = engine.llm.llm_engine, []
    for name, prompt in (("decoding", engine.prompt(1500, 9)), ("short", engine.prompt(1520, 1))):
        core.add_request(name, {"prompt_token_ids": prompt}, greedy_params(12))
        outputs += core.step() + core.step()
    while core.has_unfinished_requests():
        outputs += core.step()
    first, second = (output for output in outputs if output.finished)
    engine.reference.assert_output_agrees(first)
    engine.reference.assert_output_agrees(second)


def test_tokens_are_right_after_preemption(engine):
    engine.generate([engine.prompt(1100 + 60 * each, 54 + each) for each in range(4)], 16)
    assert any(step.preempted_req_ids for step in engine.steps)


def test_a_long_answer_is_right_as_drafts_are_accepted_and_rejected(engine):
    def counts():
        """Of the steps with drafts: all, then those that accepted at least one, two and three."""
        if engine.config.speculative_config is None:
            return None
        accepted = engine.metric("spec_decode_num_accepted_tokens_per_pos").values
        return torch.tensor([engine.metric("spec_decode_num_drafts").value, *accepted])

    before = counts()
    engine.generate([engine.prompt(1400, 20)], num_tokens=50)
    if before is not None:
        steps, some, _, every = (counts() - before).tolist()
        assert steps > some > every > 0


def attention(**options):
    """The attention behind KVTIDE_CPU=1, for one head of four numbers."""
    return TorchAttentionBackend.get_impl_cls()(1, 4, 1.0, **options)


def test_attention_reads_nothing_behind_its_window():
    """A mask would hide such a read from the tests above, but it does not hide a NaN."""
    length, block_size, window, num_queries = 40, 16, 6, 3
    cache = torch.ones(3, 1, block_size, 8)
    cache.view(-1, 8)[: length - num_queries - window + 1] = torch.nan
    batch = SimpleNamespace(
        query_start_loc=torch.tensor([0, num_queries]),
        seq_lens=torch.tensor([length]),
        block_table_tensor=torch.tensor([[0, 1, 2]]),
    )
    query, output = torch.ones(num_queries, 1, 4), torch.empty(num_queries, 1, 4)
    attention(sliding_window=window).forward(None, query, None, None, cache, batch, output)
    torch.testing.assert_close(output, torch.ones_like(output))


@pytest.mark.parametrize("option", ["alibi_slopes", "logits_soft_cap", "chunk_lookback"])
def test_attention_refuses_what_it_would_ignore(option):
    with pytest.raises(ValueError, match=f"cannot run attention with {option}"):
        attention(**{option: 1})
