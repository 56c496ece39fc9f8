"""How vLLM would lay a model out in a pool: its groups of layers, and what a block costs."""

from dataclasses import dataclass
from math import lcm
from typing import Self

from kvtide._layout import Group, Layout
from kvtide.replay._model import CHUNKED, FULL, STATE, WINDOW, Model

STEP_TOKENS = 8192


@dataclass(frozen=True)
class Geometry:
    block_size: int
    groups: list[Group]
    block_bytes: int | None
    """None without a model."""

    @classmethod
    def dense(cls, block_size: int) -> Self:
        return cls(block_size, [_group(FULL, Model({}, 0), block_size)], None)

    @classmethod
    def of(cls, model: Model, block_size: int, bytes_per_value: int) -> Self:
        """A state fills one block, so for a hybrid model `block_size` is only where to start."""
        token_bytes = model.values_per_token * bytes_per_value
        if STATE in model.layers:
            step = lcm(block_size, model.state_alignment)
            block_size = step * -(-model.state_bytes // (step * token_bytes))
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
        return sum(group.kind == FULL for group in self.groups)

    @property
    def is_dense(self) -> bool:
        return self.num_full_groups == len(self.groups)

    def tokens_in(self, num_blocks: int) -> int:
        """What the pool would hold if states and windows took no room."""
        return num_blocks * self.block_size // max(self.num_full_groups, 1)

    def blocks_for(self, num_tokens: int) -> int:
        return num_tokens * max(self.num_full_groups, 1) // self.block_size

    def blocks_held(self, length: int) -> int:
        """The most that a request holds at once. vLLM starts only with room for that."""
        num_columns = -(-length // self.block_size)
        return sum(
            group.max_held or 0
            if group.kind == STATE
            else min(num_columns, group.max_held or num_columns)
            for group in self.groups
        )

    def layout(self, num_blocks: int, eviction: str) -> Layout:
        """With vLLM's defaults."""
        return Layout(
            num_blocks=num_blocks,
            groups=self.groups,
            hash_size=self.block_size,
            hash_lookahead=0,
            hits_inside_blocks=False,
            junctions_inside_blocks=False,
            retention_interval=0,
            min_last_chunk=0,
            max_steps_in_flight=1,
            eviction=eviction,
        )


def _group(kind: str, model: Model, block_size: int) -> Group:
    sizes, max_held = {
        FULL: ((), None),
        WINDOW: ((model.window - 1, 0), -(-(model.window - 1 + STEP_TOKENS) // block_size) + 1),
        CHUNKED: ((model.chunk,), -(-(model.chunk + STEP_TOKENS) // block_size)),
        STATE: ((0, 0), 2),
    }[kind]
    return Group(kind, sizes, block_size, is_cached=True, is_zeroed=False, max_held=max_held)
