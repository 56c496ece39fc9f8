"""The checks of the operands before a launch, and the cache of the last launch."""

from unittest import mock

import pytest
import torch

from kvtide.kernels import (
    Committer,
    GatedNorm,
    Gates,
    Records,
    Rows,
    Shape,
    States,
    _recurrence,
    convolve,
    recur,
)

SHAPE = Shape(2, 4, 8, 16, 3)


@pytest.fixture
def records():
    """Records whose launches are cached already, as for every layer of a step but the first."""
    run(records := Records(SHAPE, 2, 2, torch.float32, "cpu"))
    return records


def run(records, layer=0, beta_scale=1.0, eps=1e-6, activation="silu", **changes):
    def given(name, *sizes, dtype=torch.float32):
        return changes.get(name, lambda it: it)(torch.zeros(sizes, dtype=dtype))

    tokens = SHAPE.split(given("qkv", 5, 96), given("a", 5, 4), given("b", 5, 4))
    tokens = tokens._replace(k=given("k", 5, 2, 8), v=given("v", 5, 4, 16))
    sizes = {"starts": 1, "slots": 0, "requests": 0, "tokens": 4}
    rows = Rows(*(given(name, size, dtype=torch.int32) for name, size in sizes.items()))
    convolve(tokens, given("taps", 96, 4), given("inputs", 3, 6, 96), rows, records)
    gates = Gates(given("a_log", 4), given("dt_bias", 4), beta_scale)
    matrices, out = given("matrices", 3, 4, 16, 8), given("out", 5, 4, 16)
    norm = GatedNorm(given("gate", 5, 4, 16), given("weight", 16), eps, activation)
    recur(tokens, gates, matrices, rows, records, layer, out, norm)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qkv": lambda it: it[:, 1:]}, r"qkv must have the shape \[any, 96\], got \[5, 95\]"),
        ({"qkv": torch.Tensor.half}, "q must be torch.float32, got torch.float16"),
        ({"k": lambda it: it[1:]}, r"k must have the shape \[5, 2, 8\], got \[4, 2, 8\]"),
        ({"v": lambda it: it.flatten(1)}, r"v must have the shape \[5, 4, 16\]"),
        ({"a": torch.Tensor.double}, "a must be .* got torch.float64"),
        ({"b": lambda it: it.to("meta")}, "b is on meta, but the records are on cpu"),
        ({"starts": lambda it: it[:0]}, r"starts must have the shape \[1\]"),
        ({"slots": torch.Tensor.float}, "slots must be torch.int32 or torch.int64"),
        ({"requests": torch.Tensor.tolist}, "requests must be a tensor, got list"),
        ({"tokens": lambda it: it[::2]}, "tokens must be contiguous"),
        ({"taps": lambda it: it[:, :3]}, r"taps must have the shape \[96, 4\]"),
        ({"inputs": lambda it: it[:, :3]}, r"inputs must have the shape \[any, 6, 96\]"),
        ({"a_log": lambda it: it[:2]}, r"a_log must have the shape \[4\]"),
        ({"matrices": lambda it: it.mT.contiguous().mT}, "each slot of matrices must be contig"),
        ({"out": lambda it: it[:4]}, r"out must have the shape \[5, 4, 16\]"),
        ({"layer": 2}, "there is no layer 2 among 2"),
        ({"gate": lambda it: it[:4]}, r"gate must have the shape \[5, 4, 16\]"),
        ({"weight": lambda it: it[:8]}, r"weight must have the shape \[16\]"),
        ({"activation": "relu"}, "activation must be 'silu' or 'sigmoid', got 'relu'"),
    ],
)
def test_a_wrong_operand_is_named(records, changes, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        run(records, **changes)


@pytest.mark.parametrize(
    ("changes", "is_cached"),
    [
        ({"layer": 1, "out": torch.ones_like}, True),
        ({"weight": lambda it: torch.zeros(17)[1:]}, False),
        ({"a": lambda it: torch.zeros(5, 8)[:, :4]}, False),
        ({"a": torch.Tensor.half}, False),
        ({"tokens": lambda it: None}, False),
        ({"beta_scale": 2.0}, False),
        ({"eps": 1e-5}, False),
    ],
)
def test_a_launch_is_reused_only_for_the_same_metadata(records, changes, is_cached):
    with mock.patch.object(_recurrence, "_plan", wraps=_recurrence._plan) as plan:
        run(records, **changes)
    assert plan.called != is_cached


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((2, 3, 8, 8, 1), "3 value heads cannot share 2 key heads"),
        ((1, 1, 512, 8, 1), "key_dim can be up to 256"),
        ((1, 1, 8, 8, 0), "max_drafts must be a positive integer"),
    ],
)
def test_an_impossible_shape_is_refused(sizes, message):
    with pytest.raises(ValueError, match=message):
        Shape(*sizes)


def test_layers_must_be_alike_and_as_many_as_the_records_have():
    records = Records(SHAPE, 2, 1, torch.float32, "cpu")
    states = States(torch.zeros(3, 6, 96), torch.zeros(3, 4, 16, 8))
    with pytest.raises(ValueError, match="the records have 2 layers"):
        Committer(records, [states])
    with pytest.raises(ValueError, match="the same dtypes, shapes and strides"):
        Committer(records, [states, states._replace(matrices=states.matrices.bfloat16())])
