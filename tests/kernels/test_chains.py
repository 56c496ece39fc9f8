"""The kernels against the float64 reference. `Chain` compares all outputs and states."""

import pytest
import torch

from kvtide import kernels
from kvtide.kernels import Committer, Records, Rows, Shape, States, Tokens, _check
from kvtide.kernels._check import Chain
from kvtide.vllm._gdn.boundaries import Boundaries

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SMALL = Shape(key_heads=1, value_heads=2, key_dim=8, value_dim=8, max_drafts=3)


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def random_batch(shape, length, device):
    generator = torch.Generator().manual_seed(length)
    qkv = torch.randn(length, shape.channels, generator=generator).to(device)
    a, b = torch.randn(2, length, shape.value_heads, generator=generator).to(device)
    return shape.split(qkv, a, b)


def contents(chain):
    return [tensor.clone() for tensor in (*chain.states, *chain.records._buffers)]


@pytest.mark.parametrize(
    ("shape", "dtype", "state_dtype", "num_steps"),
    [
        (SMALL, FP32, FP32, 40),
        (Shape(1, 2, 128, 128, 3), FP32, FP32, 8),
        (Shape(2, 6, 24, 72, 2), FP32, FP32, 3),
        (Shape(1, 1, 16, 16, 7), FP32, FP32, 10),
        (Shape(2, 2, 16, 16, 1), FP16, FP32, 6),
        (SMALL, BF16, FP32, 6),
        (SMALL, BF16, BF16, 6),
    ],
    ids=str,
)
def test_random_steps_with_skipped_and_reordered_rows(device, shape, dtype, state_dtype, num_steps):
    chain = Chain(shape, dtype, state_dtype, device, num_requests=3, seed=num_steps)
    for step in range(num_steps):
        chain.random_step()
        if step % 7 == 6:
            chain.flush([step % 3])
    chain.flush([0, 1, 2])


def test_beta_can_be_scaled(device):
    chain = Chain(SMALL, FP32, FP32, device, num_requests=1, beta_scale=2.0)
    chain.step({0: (4, 3)})
    chain.flush([0])


def test_every_valid_count_works_and_a_step_with_no_drafts_follows(device):
    chain = Chain(SMALL, FP32, FP32, device, num_requests=1)
    for count in (1, 2, 3, 4):
        chain.step({0: (4, count)})
        chain.step({0: (1, 1)})


@pytest.mark.parametrize(("given", "kept"), [(-7, 1), (0, 1), (4, 3), (2**31 - 1, 3)])
def test_a_count_out_of_range_is_clamped_to_its_row(device, given, kept):
    chain = Chain(SMALL, FP32, FP32, device, num_requests=2)
    accept = chain.records.accept
    chain.records.accept = lambda *rows: accept(*rows[:2], integers([given, 2], device))
    chain.step({0: (3, kept), 1: (4, 2)})
    chain.records.accept = accept
    chain.step({0: (1, 1)})
    chain.flush([0, 1])


def test_a_forgotten_request_starts_from_its_slot(device):
    chain = Chain(SMALL, FP32, FP32, device, num_requests=1)
    chain.step({0: (4, 4)})
    chain.records.forget(0)
    chain._expected[0] = chain._read(1)
    chain.step({0: (2, 2)})


@pytest.mark.parametrize("gate", ["a", "b"])
def test_gates_that_skip_the_index_are_caught(device, monkeypatch, gate):
    """The fault reads a gate in order from the batch's start, where other requests are."""

    def recur(tokens, gates, matrices, rows, *more):
        misread = getattr(tokens, gate).clone()
        misread[rows.tokens.long()] = getattr(tokens, gate)[: len(rows.tokens)]
        kernels.recur(tokens._replace(**{gate: misread}), gates, matrices, rows, *more)

    monkeypatch.setattr(_check, "recur", recur)
    with pytest.raises(ArithmeticError, match="an output differs"):
        kernels.check(SMALL, BF16, FP32, device)


@pytest.mark.parametrize(
    ("shape", "dtype", "activation", "is_mixed"),
    [
        (SMALL, FP32, "sigmoid", True),
        (Shape(1, 2, 128, 128, 3), BF16, "silu", False),
        (Shape(2, 4, 24, 72, 2), FP32, "silu", True),
    ],
    ids=str,
)
def test_the_fused_norm_changes_only_the_outputs(device, shape, dtype, activation, is_mixed):
    chain, longest = Chain(shape, dtype, FP32, device, num_requests=2), 1 + shape.max_drafts
    chain.step({0: (longest, longest), 1: (2, 2)})
    chain.compare_norm([longest, 2], activation, is_mixed)


def test_a_wrong_norm_is_caught(device, monkeypatch):
    def recur(*operands):
        kernels.recur(*operands[:7], *(it._replace(activation="sigmoid") for it in operands[7:]))

    monkeypatch.setattr(_check, "recur", recur)
    with pytest.raises(ArithmeticError, match="a normalised output differs"):
        kernels.check(SMALL, BF16, FP32, device)


def test_under_the_norm_a_dead_row_is_filled_in_all_its_tiles(device):
    shape = Shape(1, 1, 8, 72, 1)
    chain, tokens = Chain(shape, FP32, FP32, device, 2), random_batch(shape, 3, device)
    rows = Rows(*(integers(it, device) for it in ([0, 1, 2], [0, 9], [0, 1])))
    norm = kernels.GatedNorm(tokens.v, torch.ones(72, device=device), 1e-6)
    out = torch.ones_like(tokens.v)
    kernels.recur(tokens, chain.gates, chain.states.matrices, rows, chain.records, 0, out, norm)
    expected = torch.tensor([0, torch.nan, 1], device=device).view(3, 1, 1).expand_as(out)
    torch.testing.assert_close(out, expected, equal_nan=True)


def test_ordinary_requests_ahead_change_nothing_and_are_left_alone(device):
    def run(tokens, index):
        chain, one = Chain(SMALL, FP32, FP32, device, 1), integers([1], device)
        return chain.run(tokens, Rows(integers([0, 4], device), one, one - 1, index))

    mixed = random_batch(SMALL, 9, device)
    before = Tokens(*(tensor.clone() for tensor in mixed))
    alone = run(Tokens(*(tensor[5:].clone() for tensor in mixed)), None)
    together = run(mixed, torch.arange(5, 9, device=device))
    torch.testing.assert_close(together[5:], alone)
    assert not together[:5].any()
    assert all(torch.equal(now[:5], then[:5]) for now, then in zip(mixed, before, strict=True))


def test_projections_interleaved_by_key_head_are_read_in_place(device):
    shape = Shape(2, 4, 8, 16, 3)
    q, k, v, a, b = flat = random_batch(shape, 4, device)
    qkvz = torch.cat((q, k, v.reshape(4, 2, 32), v.new_zeros(4, 2, 32)), dim=2)
    ba = torch.cat((b.view(4, 2, 2), a.view(4, 2, 2)), dim=2)
    values = qkvz[..., 16:48].unflatten(2, (2, 16))
    interleaved = Tokens(qkvz[..., :8], qkvz[..., 8:16], values, ba[..., 2:], ba[..., :2])
    rows = Rows(*(integers(it, device) for it in ([0, 4], [1], [0])))
    expected, found = (
        Chain(shape, FP32, FP32, device, 1).run(it, rows) for it in (flat, interleaved)
    )
    torch.testing.assert_close(found.flatten(1, 2), expected)
    assert not qkvz[..., 48:].any()


def test_states_in_pages_past_two_to_the_31(device):
    """The states lie in pages, as in vLLM. Pages that are never touched take no CPU memory."""
    chain, stride = Chain(SMALL, BF16, BF16, device, num_requests=1), 2**30 + 64
    pages = torch.empty(2 * stride + 4096, dtype=BF16, device=device)
    inputs = pages.as_strided((3, 6, SMALL.channels), (stride, 1, 6))
    matrices = pages.as_strided((3, 2, 8, 8), (stride, 64, 8, 1), storage_offset=1024)
    chain.states = States(inputs.copy_(chain.states.inputs), matrices.copy_(chain.states.matrices))
    chain.step({0: (4, 3)})
    chain.step({0: (4, 2)})
    rows = Rows(*(integers(it, device) for it in ([0, 1], [2], [0])))
    before = matrices[2].clone()
    chain.run(Tokens(*(it.to(BF16) for it in random_batch(SMALL, 1, device))), rows)
    assert not torch.equal(matrices[2], before)


@pytest.mark.parametrize(
    ("starts", "slot", "number", "filler"),
    [
        ([2, 2], 1, 0, None),
        ([3, 1], 1, 0, None),
        ([0, 2], 0, 0, 0.0),
        ([0, 2], -1, 0, 0.0),
        ([0, 2], 5, 0, torch.nan),
        ([0, 2], 1, 2, torch.nan),
        ([0, 2], 1, -1, torch.nan),
        ([0, 5], 1, 0, torch.nan),
        ([-1, 2], 1, 0, torch.nan),
        ([4, 7], 1, 0, torch.nan),
    ],
)
def test_an_empty_null_or_impossible_row_touches_no_state(device, starts, slot, number, filler):
    chain, tokens = Chain(SMALL, FP32, FP32, device, 2), random_batch(SMALL, 6, device)
    chain.step({0: (3, 2)})
    before, values = contents(chain), tokens.v.clone()
    rows = Rows(*(integers(it, device) for it in (starts, [slot], [number])))
    out = torch.full((8, 2, 8), 7.0, device=device)
    kernels.convolve(tokens, chain.conv_weights, chain.states.inputs, rows, chain.records)
    kernels.recur(tokens, chain.gates, chain.states.matrices, rows, chain.records, 0, out[1:7])
    expected = torch.full_like(out, 7.0)
    if filler is not None:
        expected[1:7][max(starts[0], 0) : starts[1]] = filler
    torch.testing.assert_close(out, expected, equal_nan=True)
    assert all(map(torch.equal, contents(chain), before))
    assert torch.equal(tokens.v, values)


def test_a_token_outside_the_batch_is_not_touched(device):
    chain, padded = Chain(SMALL, FP32, FP32, device, 1), random_batch(SMALL, 4, device)
    tokens, before = Tokens(*(tensor[1:3] for tensor in padded)), padded.v.clone()
    rows = Rows(*(integers(it, device) for it in ([0, 3], [1], [0], [0, -1, 2])))
    out = torch.zeros(4, 2, 8, device=device)
    kernels.convolve(tokens, chain.conv_weights, chain.states.inputs, rows, chain.records)
    kernels.recur(tokens, chain.gates, chain.states.matrices, rows, chain.records, 0, out[1:3])
    assert out.flatten(1).any(dim=1).tolist() == [False, True, False, False]
    assert torch.equal(padded.v[[0, 2, 3]], before[[0, 2, 3]])


@pytest.mark.parametrize(
    "row", [(0, 1, 3, 0), (0, 1, 3, 5), (0, 0, 3, 2), (0, 1, 0, 2), (0, 5, 3, 2), (2, 1, 3, 2)]
)
def test_an_impossible_commit_changes_nothing(device, row):
    chain = Chain(SMALL, FP32, FP32, device, num_requests=2)
    chain.step({0: (4, 4)})
    before = contents(chain)
    Committer(chain.records, [chain.states]).commit(*(integers([it], device) for it in row))
    assert all(map(torch.equal, contents(chain), before))


def test_each_layer_commits_its_own_records_in_its_own_groups_slots(device):
    records = Records(SMALL, 3, 1, FP32, device)
    chains = [Chain(SMALL, FP32, FP32, device, 1, seed) for seed in range(3)]
    starts, requests, slots = (integers(it, device) for it in ([0, 3], [0], [[1], [2]]))
    groups, expected = [0, 1, 0], []
    for layer, (chain, group) in enumerate(zip(chains, groups, strict=True)):
        tokens, matrices = random_batch(SMALL, 3 + layer, device), chain.states.matrices
        steps = kernels.reference.recur(tokens, chain.gates, matrices[1 + group].clone())
        expected.append(list(steps)[2][1])
        rows = Rows(starts, slots[group], requests)
        kernels.recur(tokens, chain.gates, matrices, rows, records, layer, tokens.v.clone())
    records.accept(starts, requests, starts[1:])
    Committer(records, [chain.states for chain in chains], groups).flush(requests, slots)
    for chain, group, matrix in zip(chains, groups, expected, strict=True):
        torch.testing.assert_close(chain.states.matrices[1 + group], matrix)


def test_a_boundary_among_the_accepted_tokens_names_its_columns_block(device):
    tables = [integers(range(first, first + 12), device).view(4, 3) for first in (10, 50)]
    # Blocks of 8. The requests end before a boundary, on it, past it, and a step after it.
    columns, computed = integers([1, 0, 1, 1], device), integers([7, 8, 10, 10], device)
    requests, accepted = integers([3, 2, 1, 0], device), integers([2, 3, 4, 2], device)
    running, checkpoints, counts = Boundaries(tables, columns, 8).find(requests, accepted, computed)
    assert running.tolist() == [[20, 17, 13, 11], [60, 57, 53, 51]]
    assert checkpoints.tolist() == [[0, 16, 13, 0], [0, 56, 53, 0]]
    assert counts.tolist() == [0, 1, 4, 0]
