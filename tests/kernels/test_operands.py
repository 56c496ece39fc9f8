"""What is refused before a launch."""

import pytest
import torch

from kvtide.kernels import Committer, Gates, Records, Rows, Shape, States, convolve, recur

SHAPE = Shape(2, 4, 8, 16, 3)


def run(**changes):
    def given(name, *sizes, dtype=torch.float32):
        return changes.get(name, lambda it: it)(torch.zeros(sizes, dtype=dtype))

    records = Records(SHAPE, 1, 2, torch.float32, "cpu")
    tokens = SHAPE.split(given("qkv", 5, 96), given("a", 5, 4), given("b", 5, 4))
    tokens = tokens._replace(k=given("k", 5, 2, 8), v=given("v", 5, 4, 16))
    sizes = {"starts": 1, "slots": 0, "requests": 0, "tokens": 4}
    rows = Rows(*(given(name, size, dtype=torch.int32) for name, size in sizes.items()))
    convolve(tokens, given("taps", 96, 4), given("inputs", 3, 6, 96), rows, records)
    gates = Gates(given("a_log", 4), given("dt_bias", 4))
    matrices, out = given("matrices", 3, 4, 16, 8), given("out", 5, 4, 16)
    recur(tokens, gates, matrices, rows, records, changes.get("layer", 0), out)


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
        ({"layer": 1}, "there is no layer 1 among 1"),
    ],
)
def test_a_wrong_operand_is_named(changes, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        run(**changes)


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
