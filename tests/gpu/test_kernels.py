"""The Gated DeltaNet kernels, compiled: the interpreter's tests, and what only a GPU can show."""

import pytest
import torch
from test_chains import *  # noqa: F403

from kvtide.kernels import Rows, Shape, Tokens
from kvtide.kernels._check import Chain


@pytest.mark.parametrize("value_heads", [32, 48, 64])
@pytest.mark.parametrize(
    "dtypes", [(torch.float32,) * 2, (torch.bfloat16, torch.float32), (torch.bfloat16,) * 2]
)
def test_real_shapes_with_enough_rows_to_show_a_race(value_heads, dtypes):
    chain = Chain(Shape(16, value_heads, 128, 128, 3), *dtypes, "cuda", num_requests=24)
    for _ in range(4):
        chain.random_step()
    chain.compare_norm([4, 1, 3] * 8, "silu")
    chain.flush(list(range(24)))


class ReplayedChain(Chain):
    """Every step runs through one CUDA graph, padded as vLLM pads it."""

    def capture(self, num_rows):
        shape, length = self.shape, 2 * num_rows * (1 + self.shape.max_drafts)
        a, b = self._random(self._dtype, 2, length, shape.value_heads)
        self.tokens = shape.split(self._random(self._dtype, length, shape.channels), a, b)
        sizes = (num_rows + 1, num_rows, num_rows, length)
        self.rows = Rows(*(self._integers([0] * size) for size in sizes))
        super().run(self.tokens, self.rows)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.out = super().run(self.tokens, self.rows)

    def run(self, tokens: Tokens, rows: Rows):
        self.rows.starts.fill_(rows.starts[-1])
        self.rows.slots.zero_()
        if rows.tokens is None:
            rows = rows._replace(tokens=torch.arange(len(tokens.q)))
        for buffer, values in zip((*self.tokens, *self.rows), (*tokens, *rows), strict=True):
            buffer[: len(values)] = values
        self.graph.replay()
        return self.out


def test_a_cuda_graph_replays_other_batches():
    chain = ReplayedChain(Shape(16, 32, 128, 128, 3), torch.bfloat16, torch.float32, "cuda", 6)
    chain.capture(num_rows=8)
    for _ in range(10):
        chain.random_step()
