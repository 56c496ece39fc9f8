"""Conversations, told apart with no session id.

A request that ends leaves a *pause* at a block near the end of its prompt. A longer prompt with
that block is its next turn. Until then the context is *live*: it needs its rank's memory, with a
weight that fades, since it may never return.

Any other prompt leaves a *fork* at the last block that it shares with earlier ones. Forks tell a
system prompt, or a prompt with many samples, from one conversation's history.
"""

import math
from typing import NamedTuple

import numpy as np

from kvtide._placement.holdings import Match
from kvtide._placement.memory import Floats, Memory, Table
from kvtide._placement.prompts import Keys, Prompt

# The time in which a pause or a fork loses all but 1/e of its weight.
_FADE_SECONDS = 120.0
# A chat template can end a prompt with some tokens that the next turn lacks.
_UNSTABLE_TOKENS = 8
# A turn adds at least this much. Less is a retry, or another question after one system prompt.
_MIN_TURN_TOKENS = 16
# A prefix with this many forks is no single conversation's.
_MANY_FORKS = 3
# A pause is looked for around this many of a prompt's deepest known blocks.
_NUM_SEARCHED = 32


class Lineage(NamedTuple):
    home: int | None
    """The rank of the previous turn, if the prompt is a conversation's next."""
    num_users: Floats
    """For each span of the match, the contexts that have lately shared it, with this one."""


class Contexts:
    def __init__(self, memory: Memory) -> None:
        self._paused_tokens, self._counted_at = memory["paused_tokens"]
        self._pauses, self._forks = Table(memory["pauses"]), Table(memory["forks"])

    def paused_tokens(self, now: float) -> Floats:
        """For each rank, the tokens of its live contexts that have no request in flight."""
        tokens: Floats = self._paused_tokens * _fade(now - self._counted_at)
        return tokens

    def on_arrival(self, prompt: Prompt, match: Match, now: float) -> Lineage:
        if not len(match.known):
            return Lineage(None, np.empty(0))
        found, forks = self._forks.find(prompt.keys[match.known])
        blocks, counts = match.known[found], forks[:, 0] * _fade(now - forks[:, 1])
        num_users = 1 + (blocks >= match.blocks[:, None]) @ counts
        # A very short question leaves its pause inside the system prompt.
        is_shared = np.cumsum(counts[::-1])[::-1] >= _MANY_FORKS
        num_shared = int(blocks[is_shared].max(initial=-1)) + 1
        if (home := self._resume(prompt, match, num_shared, now)) is None:
            last = match.known[-1:]
            self._forks.put(prompt.keys[last], [1 + counts[blocks == last].sum(), now])
        return Lineage(home, num_users)

    def pause(self, key: Keys, num_prompt_tokens: int, rank: int, size: float, now: float) -> None:
        """`key` is from `key_to_pause_at`, and `size` is the tokens that the context keeps."""
        if len(key):
            self._pauses.put(key, [num_prompt_tokens, rank, size, now])
            self._add(rank, size, now)

    def forget(self, rank: int) -> None:
        self._paused_tokens[rank] = 0

    def _resume(self, prompt: Prompt, match: Match, num_shared: int, now: float) -> int | None:
        """Ends the deepest pause in the prompt. Returns its rank, if this is the next turn."""
        # The pause's own block may have lost its stamp, but hardly with both of its neighbours.
        near = np.unique(match.known[-_NUM_SEARCHED:, None] + (-1, 0, 1))
        near = near[(near >= 0) & (near < len(prompt.keys))]
        found, pauses = self._pauses.find(prompt.keys[near])
        if not len(blocks := near[found]):
            return None
        num_earlier_tokens, rank, size, paused_at = pauses[-1]
        self._pauses.remove(prompt.keys[blocks[-1:]])
        self._add(int(rank), -size * math.exp(min(paused_at - now, 0) / _FADE_SECONDS), now)
        is_longer = prompt.num_tokens >= num_earlier_tokens + _MIN_TURN_TOKENS
        return int(rank) if is_longer and blocks[-1] >= num_shared else None

    def _add(self, rank: int, num_tokens: float, now: float) -> None:
        total = self.paused_tokens(now)[rank] + num_tokens
        self._paused_tokens[rank], self._counted_at[rank] = max(total, 0), now


def key_to_pause_at(prompt: Prompt) -> Keys:
    """One key, or none if the prompt is too short."""
    num_blocks = max(prompt.num_tokens - _UNSTABLE_TOKENS, 0) // prompt.block_size
    return prompt.keys[:num_blocks][-1:].copy()


def _fade(seconds: Floats) -> Floats:
    # Another server may have read the clock later, and still have written first.
    weights: Floats = np.exp(-np.maximum(seconds, 0) / _FADE_SECONDS)
    return weights
