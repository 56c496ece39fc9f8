"""The kernels' self-test: a seeded chain of steps, compared with the float64 reference."""

import copy
import random
from itertools import accumulate
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from kvtide.kernels import reference
from kvtide.kernels._commit import Committer
from kvtide.kernels._convolution import convolve
from kvtide.kernels._operands import HISTORY, GatedNorm, Gates, Rows, Shape, States, Tokens
from kvtide.kernels._records import Records
from kvtide.kernels._recurrence import recur

_NUM_REQUESTS = 2
_NUM_STEPS = 4


def check(
    shape: Shape, dtype: torch.dtype, state_dtype: torch.dtype, device: torch.device | str
) -> None:
    """Raises `ArithmeticError` if the kernels disagree with the reference on this device."""
    chain = Chain(shape, dtype, state_dtype, device, _NUM_REQUESTS)
    longest = 1 + shape.max_drafts
    chain.step({0: (longest, longest), 1: (longest, 2)})
    for _ in range(_NUM_STEPS - 1):
        chain.random_step()
    chain.compare_norm([longest, 1], "silu")
    chain.flush([0, 1])


class _State(NamedTuple):
    conv: Tensor
    recurrent: Tensor


class Chain:
    """A chain runs steps in one layer, and compares each output and state with the reference.

    Request `r` runs in slot `1 + r`, and its checkpoints go to slot `1 + r + num_requests`.
    """

    def __init__(
        self,
        shape: Shape,
        dtype: torch.dtype,
        state_dtype: torch.dtype,
        device: torch.device | str,
        num_requests: int,
        seed: int = 0,
        beta_scale: float = 1.0,
    ) -> None:
        self.shape, self._dtype, self._device = shape, dtype, device
        self._choices, self._numbers = random.Random(seed), torch.Generator().manual_seed(seed)
        roughest = max(torch.finfo(dtype).eps, torch.finfo(state_dtype).eps)
        self._tolerance = max(8 * roughest, 1e-5)
        self.records = Records(shape, 1, num_requests, dtype, device)
        self.conv_weights = self._random(dtype, shape.channels, HISTORY + 1) / 2
        a_log, dt_bias = self._random(torch.float32, 2, shape.value_heads)
        self.gates = Gates(a_log - 2, dt_bias.to(dtype, copy=True), beta_scale)
        slots = 1 + 2 * num_requests
        self.states = States(
            self._random(dtype, slots, HISTORY + shape.max_drafts, shape.channels),
            self._random(state_dtype, slots, shape.value_heads, shape.value_dim, shape.key_dim),
        )
        self._is_mixed = False
        self._expected = [self._read(1 + request) for request in range(num_requests)]

    def random_step(self) -> None:
        choose, everyone = self._choices.randint, range(len(self._expected))
        requests = self._choices.sample(everyone, choose(1, len(everyone)))
        lengths = {request: choose(1, 1 + self.shape.max_drafts) for request in requests}
        self.step({request: (length, choose(1, length)) for request, length in lengths.items()})

    def step(self, plan: dict[int, tuple[int, int]]) -> None:
        """Runs one step. `plan` has each request's number of tokens, and how many are accepted."""
        lengths, counts = zip(*plan.values(), strict=True)
        starts = [0, *accumulate(lengths)]
        # Every other step is mixed with ordinary requests. Each kind has its own binaries.
        self._is_mixed, index = not self._is_mixed, list(range(starts[-1]))
        if self._is_mixed:
            index = self._choices.sample(range(2 * len(index)), len(index))
        qkv = self._random(self._dtype, 2 * len(index), self.shape.channels)
        a, b = self._random(self._dtype, 2, len(qkv), self.shape.value_heads)
        given = [_exact(tensor) for tensor in (qkv, a, b)]

        requests = self._integers(list(plan))
        places = self._integers(index).long() if self._is_mixed else None
        rows = Rows(self._integers(starts), 1 + requests, requests, places)
        out = self.run(self.shape.split(qkv, a, b), rows)
        self.records.accept(rows.starts, requests, self._integers(list(counts)))
        saved = [self._choices.randint(1, count) for count in counts]
        checkpoints = rows.slots + len(self._expected)
        self._committer().commit(requests, rows.slots, checkpoints, self._integers(saved))

        for row, request in enumerate(plan):
            tokens = index[starts[row] : starts[row + 1]]
            outputs, after = self._expect(self._expected[request], *(it[tokens] for it in given))
            self._compare("an output", out[tokens], outputs)
            self._compare_slot("a state", 1 + request, after[0])
            self._compare_slot("a checkpoint", int(checkpoints[row]), after[saved[row] - 1])
            self._expected[request] = after[counts[row] - 1]

    def run(self, tokens: Tokens, rows: Rows) -> Tensor:
        out = tokens.v.new_zeros(tokens.v.shape)
        convolve(tokens, self.conv_weights, self.states.inputs, rows, self.records)
        recur(tokens, self.gates, self.states.matrices, rows, self.records, 0, out)
        return out

    def compare_norm(
        self, lengths: list[int], activation: Literal["silu", "sigmoid"], is_mixed: bool = False
    ) -> None:
        """Runs the recurrence with the fused norm and without, on copies, and compares the two.

        The baseline is the kernel's own output, since the norm magnifies a small output's rounding.
        """
        shape, length = self.shape, sum(lengths)
        a, b = self._random(self._dtype, 2, 2 * length, shape.value_heads)
        tokens = shape.split(self._random(self._dtype, 2 * length, shape.channels), a, b)
        gate = self._random(self._dtype, *tokens.v.shape)
        norm = GatedNorm(gate, self._random(self._dtype, shape.value_dim) / 4, 1e-3, activation)
        index = self._integers(self._choices.sample(range(2 * length), length)).long()
        starts = self._integers([0, *accumulate(lengths)])
        requests = self._integers(list(range(len(lengths))))
        rows = Rows(starts, 1 + requests, requests, index if is_mixed else None)

        def run(*norm: GatedNorm) -> tuple[Tensor, ...]:
            states, records = self.states.matrices.clone(), copy.deepcopy(self.records)
            out = gate.new_zeros(gate.shape)
            recur(tokens, self.gates, states, rows, records, 0, out, *norm)
            return out, states, *records._buffers

        (plain, *wanted_rest), (fused, *rest) = run(), run(norm)
        exact = norm._replace(gate=_exact(gate), weight=_exact(norm.weight))
        self._compare("a normalised output", fused, reference.normalize(_exact(plain), exact))
        for found, wanted in zip(rest, wanted_rest, strict=True):
            self._compare("a state or record under the norm", found, _exact(wanted))

    def flush(self, requests: list[int]) -> None:
        self._committer().flush(self._integers(requests), 1 + self._integers(requests))
        for request in requests:
            self._compare_slot("a flushed state", 1 + request, self._expected[request])

    def _committer(self) -> Committer:
        return Committer(self.records, [self.states])

    def _expect(
        self, before: _State, qkv: Tensor, a: Tensor, b: Tensor
    ) -> tuple[Tensor, list[_State]]:
        inputs = torch.cat((before.conv, qkv))
        tokens = self.shape.split(reference.convolve(inputs, _exact(self.conv_weights)), a, b)
        gates = Gates(_exact(self.gates.a_log), _exact(self.gates.dt_bias), self.gates.beta_scale)
        outputs, states = zip(*reference.recur(tokens, gates, before.recurrent), strict=True)
        after = [_State(inputs[n : n + HISTORY], it) for n, it in enumerate(states, start=1)]
        return torch.stack(outputs), after

    def _read(self, slot: int) -> _State:
        conv, recurrent = self.states
        return _State(_exact(conv[slot, :HISTORY]), _exact(recurrent[slot]))

    def _compare_slot(self, what: str, slot: int, expected: _State) -> None:
        for found, wanted in zip(self._read(slot), expected, strict=True):
            self._compare(what, found, wanted)

    def _compare(self, what: str, found: Tensor, expected: Tensor) -> None:
        error = float((_exact(found) - expected).abs().max())
        # float32 is held to an absolute bound, and the short formats to their largest number.
        bound = self._tolerance * (1 if self._tolerance == 1e-5 else float(expected.abs().max()))
        if not error <= bound:
            raise ArithmeticError(
                f"{what} differs from the reference by {error:.2g}, where {bound:.2g} is allowed"
            )

    def _random(self, dtype: torch.dtype, *sizes: int) -> Tensor:
        numbers = torch.randn(sizes, generator=self._numbers, dtype=torch.float32, device="cpu")
        return numbers.to(self._device, dtype)

    def _integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)


def _exact(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float64)
