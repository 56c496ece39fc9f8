"""How vLLM would lay a model out in a pool: its groups of layers, and what a block costs."""

from dataclasses import dataclass
from math import lcm
from typing import Self

from kvtide._core.layout import ChunkedLocal, FullAttention, Group, Layout, SlidingWindow, State
from kvtide._sizes import cdiv
from kvtide.replay._model import CHUNKED, FULL, STATE, WINDOW, Model

STEP_TOKENS = 8192


@dataclass(frozen=True)
class Geometry:
    block_size: int
    groups: list[Group]
    block_bytes: int | None
    """The size of a block, if the model is known."""

    @classmethod
    def dense(cls, block_size: int) -> Self:
        return cls(block_size, [_group(FULL, Model({}, 0), block_size)], None)

    @classmethod
    def of(cls, model: Model, block_size: int, bytes_per_value: int) -> Self:
        """A model's geometry. A recurrent state must fit a block, which can raise `block_size`."""
        token_bytes = model.values_per_token * bytes_per_value
        if STATE in model.layers:
            step = lcm(block_size, model.state_alignment)
            block_size = step * cdiv(model.state_bytes, step * token_bytes)
        # All groups have equally many layers, and the last of a kind is padded.
        fewest, most = min(model.layers.values()), max(model.layers.values())
        group_size = most if most < 1.5 * fewest else fewest
        groups = [
            _group(kind, model, block_size)
            for kind, num_layers in model.layers.items()
            for _ in range(0, num_layers, group_size)
        ]
        return cls(block_size, groups, group_size * block_size * token_bytes)

    @property
    def num_full_groups(self) -> int:
        return sum(isinstance(group.kind, FullAttention) for group in self.groups)

    @property
    def is_dense(self) -> bool:
        return self.num_full_groups == len(self.groups)

    def tokens_in(self, num_blocks: int) -> int:
        """The tokens that the pool would hold if states and windows took no room."""
        return num_blocks * self.block_size // max(self.num_full_groups, 1)

    def blocks_for(self, num_tokens: int) -> int:
        return num_tokens * max(self.num_full_groups, 1) // self.block_size

    def blocks_held(self, length: int) -> int:
        """The most blocks that a request uses at once. vLLM starts only with room for that."""
        num_columns = cdiv(length, self.block_size)
        return sum(
            group.max_blocks_per_request or 0
            if isinstance(group.kind, State)
            else min(num_columns, group.max_blocks_per_request or num_columns)
            for group in self.groups
        )

    def layout(self, num_blocks: int, eviction: str) -> Layout:
        """The core's layout for a pool of this size, with vLLM's default settings."""
        return Layout(
            num_blocks=num_blocks,
            groups=self.groups,
            hash_block_size=self.block_size,
            hash_lookahead=0,
            partial_hash_hits=False,
            shared_prefix_checkpoint=False,
            retention_interval=0,
            extra_checkpoints=eviction == "adaptive",
            min_last_chunk=0,
            max_steps_in_flight=1,
            eviction=eviction,
        )


def _group(name: str, model: Model, block_size: int) -> Group:
    lookback = model.window - 1
    kind, max_blocks = {
        FULL: (FullAttention(), None),
        WINDOW: (SlidingWindow(lookback), cdiv(lookback + STEP_TOKENS, block_size) + 1),
        CHUNKED: (ChunkedLocal(model.chunk), cdiv(model.chunk + STEP_TOKENS, block_size)),
        STATE: (State(), 2),
    }[name]
    return Group(
        kind, block_size, is_cached=True, is_zeroed=False, max_blocks_per_request=max_blocks
    )
