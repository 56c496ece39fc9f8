"""From traces and configs to conversations and step costs. None of this needs a scheduler."""

import random

import pytest

from kvtide.replay._config import Config
from kvtide.replay._model import Model
from kvtide.replay._requests import Step
from kvtide.simulate._clients import Turn
from kvtide.simulate._conversations import common_blocks, group_turns, in_laps
from kvtide.simulate._costs import Attention, StepCosts
from kvtide.simulate._fit import fit_costs
from kvtide.simulate._gpus import QWEN3_32B
from kvtide.simulate._report import carried
from kvtide.simulate._results import Outcome, Results
from kvtide.simulate._shape import declared_weight_bits, shape_of

TRUE_COSTS = StepCosts(5e-5, 0.014, [Attention(3e-9, 5e-8)], per_step=0.002, per_request=1e-4)


def turn(blocks):
    return Turn(len(blocks), [block.encode() for block in blocks], 1)


def test_turns_that_rewrite_their_ends_are_one_conversation():
    turns = list(map(turn, ["abcd", "wxyz", "abcdefgh", "wxyzw", "abcdefXYZ"]))
    assert group_turns(turns, 1) == [[0, 2, 4], [1, 3]]


def test_a_long_system_prompt_does_not_join_conversations_and_lasts_through_the_laps():
    system = "abcdefghijklmnop"
    turns = [turn(system + own + added) for added in ("", "x") for own in "0123456789"]
    groups = group_turns(turns, 1)
    assert groups == [[index, index + 10] for index in range(10)]
    conversations = [[turns[index] for index in group] for group in groups]
    laps = in_laps(conversations, common_blocks(conversations))
    first, *_, (again, its_next) = (next(laps) for _ in range(11))
    assert again.hashes[:-1] == first[0].hashes[:-1]
    assert first[0].hashes[-1] != again.hashes[-1] == its_next.hashes[-2]


def random_chunks(rng, most_decodes):
    ends = [rng.randint(1000, 100_000) for _ in range(rng.randint(1, most_decodes))]
    start, length = rng.randint(0, 80_000), rng.choice([0, 0, 8192, rng.randint(2, 3000)])
    return [range(end - 1, end) for end in ends] + [range(start, start + length)] * (length > 0)


def timed(chunks, seconds):
    num_pairs = sum(len(chunk) * (chunk.start + chunk.stop) for chunk in chunks) // 2
    context = sum(chunk.stop for chunk in chunks)
    return Step(seconds, len(chunks), sum(map(len, chunks)), num_pairs, context)


def test_noisy_steps_with_stalls_predict_larger_batches():
    rng = random.Random(0)
    batches = [random_chunks(rng, 6) for _ in range(1500)]
    steps = [
        timed(chunks, TRUE_COSTS.seconds(chunks) * rng.uniform(0.7, 1.3) + 20 * (index % 100 == 0))
        for index, chunks in enumerate(batches)
    ]
    costs, median_error = fit_costs(steps)
    assert median_error == pytest.approx(0.15, abs=0.03)
    for chunks in (random_chunks(rng, 24) for _ in range(50)):
        assert costs.seconds(chunks) == pytest.approx(TRUE_COSTS.seconds(chunks), rel=0.1)


def test_steps_of_one_request_do_not_charge_each_request_for_the_whole_step():
    alone = [[range(start, start + length)] for start in range(0, 900, 9) for length in (1, 500)]
    costs, _ = fit_costs([timed(chunks, 0.02 + 1e-4 * len(chunks[0])) for chunks in alone])
    assert costs.seconds([range(10, 11)] * 10) == pytest.approx(0.021, rel=0.05)


def shape(**given):
    return shape_of(Config(given), Model.from_config(given), 8, 8)


def test_a_config_gives_the_benchmarks_model():
    sizes = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
    found = shape(model_type="qwen3", vocab_size=151936, **sizes, **heads)
    assert found.attention == QWEN3_32B.attention
    assert found.weight_bytes == pytest.approx(QWEN3_32B.weight_bytes, rel=0.01)
    assert found.flops_per_token == pytest.approx(QWEN3_32B.flops_per_token, rel=0.03)


def test_a_token_meets_only_its_experts_and_ranks_share_them():
    """These are the sizes of Qwen3-30B-A3B."""
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    experts = {"num_experts": 128, "num_experts_per_tok": 8}
    found = shape(model_type="qwen3_moe", vocab_size=151936, **sizes, **heads, **experts)
    assert found.weight_bytes == pytest.approx(30.5e9, rel=0.01)
    assert found.flops_per_token == pytest.approx(2 * 2.73e9, rel=0.01)
    assert found.spread_over(4).weight_bytes == pytest.approx(8.8e9, rel=0.01)


@pytest.mark.parametrize(
    ("quantization", "bits"),
    [
        (None, 16),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8),
        ({"quant_method": "gptq", "bits": 4}, 4),
        ({"quant_method": "gptq", "bits": 8}, 8),
        ({"quant_method": "mxfp4"}, 4),
        ({"quantization": {"quant_algo": "NVFP4"}}, 4),
    ],
)
def test_the_bits_of_a_weight(quantization, bits):
    assert declared_weight_bits(quantization) == bits


def test_a_load_is_carried_only_if_all_lower_ones_are():
    def outcome(level, label, wait, num_failed=0):
        results = Results(60, 1, num_failed=num_failed, first_token_seconds=[wait])
        return Outcome(level, label, "", results, {})

    outcomes = [outcome(4, "slow", 1), outcome(2, "slow", 11), outcome(1, "slow", 10)]
    assert carried([*outcomes, outcome(1, "fails", 1, 1)], 10) == {"slow": 1, "fails": None}
