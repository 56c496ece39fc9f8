"""How vLLM would lay a model out in a pool: its groups of layers, and what a block costs."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd, lcm
from typing import Self

from kvtide._core.layout import (
    ChunkedLocal,
    Fixed,
    FullAttention,
    Group,
    Layout,
    SlidingWindow,
    State,
)
from kvtide._sizes import cdiv
from kvtide.replay._model import CHUNKED, FULL, STATE, WINDOW, Model

STEP_TOKENS = 8192


@dataclass(frozen=True)
class Geometry:
    template: Layout
    """The layout of a pool of some size, under some policy."""
    block_bytes: int | None
    """The size of a block, if the model is known."""
    step_tokens: int = STEP_TOKENS

    @classmethod
    def dense(cls, block_size: int) -> Self:
        return cls(_usual_layout([_group(FULL, Model({}, 0), block_size)]), None)

    @classmethod
    def of(cls, model: Model, block_size: int, bytes_per_value: int) -> Self:
        """A model's geometry, with blocks of at least `block_size` tokens.

        One layer's part of a block, its page, has the same size in every group. So a recurrent
        state can lengthen all blocks, and layers that take less for a token get longer ones.
        """
        token_bytes = {
            kind: model.token_bytes(kind, bytes_per_value) for kind in model.layers if kind != STATE
        }
        widest = max(token_bytes.values())
        step = lcm(block_size, model.block_multiple)
        block_size = step * max(cdiv(model.state_bytes, step * widest), 1)
        # All groups have equally many layers, and the last of a kind is padded.
        fewest, most = min(model.layers.values()), max(model.layers.values())
        group_size = most if most < 1.5 * fewest else fewest
        groups = []
        for kind, num_layers in model.layers.items():
            ratio, rest = divmod(widest, token_bytes.get(kind, widest))
            group = _group(kind, model, block_size * (1 if rest else ratio))
            groups += [group] * cdiv(num_layers, group_size)
        return cls(_usual_layout(groups), block_size * (group_size * widest + model.index_bytes))

    @property
    def groups(self) -> list[Group]:
        return self.template.groups

    @property
    def hash_size(self) -> int:
        return self.template.hash_block_size

    @cached_property
    def block_size(self) -> int:
        """The tokens from one place where a hit can end to the next."""
        return self.hash_size if self.template.partial_hash_hits else self._common_boundary

    @cached_property
    def _common_boundary(self) -> int:
        return lcm(*(group.block_size for group in self.groups))

    @cached_property
    def _full_blocks_per_boundary(self) -> int:
        full = (it for it in self.groups if isinstance(it.kind, FullAttention) and it.is_cached)
        return sum(self._common_boundary // group.block_size for group in full)

    @property
    def has_full_attention(self) -> bool:
        return self._full_blocks_per_boundary > 0

    @property
    def is_dense(self) -> bool:
        return all(isinstance(group.kind, FullAttention) for group in self.groups)

    def tokens_in(self, num_blocks: int) -> int:
        """The tokens that the pool would hold if states and windows took no room."""
        return num_blocks * self._common_boundary // max(self._full_blocks_per_boundary, 1)

    def blocks_for(self, num_tokens: int) -> int:
        return num_tokens * max(self._full_blocks_per_boundary, 1) // self._common_boundary

    def blocks_held(self, length: int) -> int:
        """The most blocks that a request uses at once. vLLM starts only with room for that."""
        total = 0
        for group in self.groups:
            most, num_columns = group.max_blocks_per_request, cdiv(length, group.block_size)
            is_constant = isinstance(group.kind, State | Fixed)
            total += (most or 0) if is_constant else min(num_columns, most or num_columns)
        return total

    def layout(self, num_blocks: int, eviction: str, num_host_blocks: int = 0) -> Layout:
        """The core's layout for a pool of this size, under this policy."""
        # An adaptive engine has no extra checkpoints only if its operator has set an interval.
        may_add = self.template.extra_checkpoints or self.template.eviction == "lru"
        return replace(
            self.template,
            num_blocks=num_blocks,
            num_host_blocks=num_host_blocks,
            groups=[replace(group, is_zeroed=False) for group in self.groups],
            extra_checkpoints=may_add and eviction == "adaptive",
            eviction=eviction,
        )


def _usual_layout(groups: list[Group]) -> Layout:
    """A layout with vLLM's default settings."""
    return Layout(
        num_blocks=2,
        groups=groups,
        hash_block_size=gcd(*(group.block_size for group in groups)),
        hash_lookahead=0,
        partial_hash_hits=False,
        shared_prefix_checkpoint=False,
        retention_interval=0,
        extra_checkpoints=False,
        min_last_chunk=0,
        max_steps_in_flight=1,
        eviction="lru",
    )


def _group(name: str, model: Model, block_size: int) -> Group:
    lookback, straddles = model.window - 1, model.chunk % block_size > 0
    kind, max_blocks = {
        FULL: (FullAttention(), None),
        WINDOW: (SlidingWindow(lookback), cdiv(lookback + STEP_TOKENS, block_size) + 1),
        CHUNKED: (
            ChunkedLocal(model.chunk),
            cdiv(model.chunk + STEP_TOKENS, block_size) + straddles,
        ),
        STATE: (State(), 2),
    }[name]
    return Group(
        kind, block_size, is_cached=True, is_zeroed=False, max_blocks_per_request=max_blocks
    )
