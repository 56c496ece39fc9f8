"""The chance that a rank still has a prefix, from what was sent to it and what then hit.

A rank's clock counts the tokens that it has computed, and a prefix is stamped with that clock when
it is used there. Its *age* is the tokens computed since, as a multiple of the rank's memory. LRU
would drop it at an age near 1. But eviction is adaptive, and a connector has a size that nobody
reports, so the chance to survive to each age is learned from the hits.

A prompt is looked up at every block, but stamped only at a few dozen: on a ladder that is the same
for all prompts, and closely before its end, where its next turn will part from it.
"""

from typing import NamedTuple

import numpy as np

from kvtide._placement.memory import NUM_AGES, Floats, Indices, Means, Memory, Table
from kvtide._placement.prompts import Keys, Prompt, mix

# The numbers of the blocks that are stamped: four in each doubling, and some counted from the end.
_LADDER = np.unique((2 ** np.arange(0, 28, 0.25)).astype(np.intp)) - 1
_FROM_THE_END = np.array([1, 2, 3, 5, 9, 17, 65, 257])
# Beside the ladder, the ranks are asked for this many of a prompt's deepest known blocks.
_NUM_DEEPEST = 12

_AGES = 2.0 ** np.arange(-3, NUM_AGES - 4)
_PRIOR_SURVIVAL = (1, 1, 0.95, 0.7, 0.3, 0.1, 0.05, 0.05, 0.02, 0.02)
_PRIOR_SHARED_SURVIVAL = 0.5


class Match(NamedTuple):
    """The part of a prompt that the node has seen, in spans. A matrix has a column a rank."""

    known: Indices
    """Every block that has a stamp."""
    blocks: Indices
    """The last block of each span."""
    starts: Floats
    ends: Floats
    ages: Floats
    """The tokens that a rank has computed since it used a span, or infinity if it never has."""
    age_groups: Indices
    chances: Floats
    """That the rank's own tiers have the span."""
    shared_chances: Floats
    """That the tier which all ranks share has the span."""

    @property
    def num_tokens(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    @property
    def lengths(self) -> Floats:
        return self.ends - self.starts


class Holdings:
    def __init__(self, memory: Memory) -> None:
        self._clocks: Floats = memory["clocks"]
        # Stamps up to these are void: one for each rank's clock, and the last for the node's.
        self._forgotten: Floats = memory["forgotten"]
        self._node_stamps = Table(memory["node_stamps"])
        self._rank_stamps = Table(memory["rank_stamps"])
        self._salts = mix(np.arange(1, len(self._clocks) + 1, dtype=np.uint64))
        self._survival = Means(memory["survival"], _PRIOR_SURVIVAL)
        self._shared_survival = Means(memory["shared_survival"], _PRIOR_SHARED_SURVIVAL)

    def match(self, prompt: Prompt, own_tokens: Floats, shared_tokens: float) -> Match:
        """`own_tokens` has the size of each rank's own tiers."""
        num_ranks = len(own_tokens)
        known, node_stamps = self._node_stamps.find(prompt.keys)
        is_asked = _LADDER[np.searchsorted(_LADDER, known)] == known
        is_asked[-_NUM_DEEPEST:] = True
        blocks, node_stamps = known[is_asked], _latest_from_here_on(node_stamps[is_asked, 0])

        keys = prompt.keys[blocks, None] ^ self._salts[:num_ranks]
        found, values = self._rank_stamps.find(keys.ravel())
        stamps = np.zeros(keys.shape)
        stamps.flat[found] = values[:, 0]
        stamps = _latest_from_here_on(stamps)
        is_valid = stamps > self._forgotten[:num_ranks]
        ages = np.where(is_valid, self._clocks[:num_ranks] - stamps, np.inf)
        groups = np.searchsorted(_AGES, ages / own_tokens)
        # A span is of no use without those before it.
        chances = np.minimum.accumulate(self._survival.values[groups] * is_valid)

        oldest = max(self._node_clock() - shared_tokens, self._forgotten[-1])
        shared_chances = self._shared_survival.values * (node_stamps > oldest)
        edges = np.concatenate(([0.0], (blocks + 1) * prompt.block_size))
        return Match(known, blocks, edges[:-1], edges[1:], ages, groups, chances, shared_chances)

    def stamp(self, keys: Keys, rank: int) -> None:
        """Notes that a rank uses these prefixes now. `keys_to_stamp` chooses them."""
        self._clocks[rank] += 1
        self._rank_stamps.put(keys ^ self._salts[rank], [self._clocks[rank]])
        self._node_stamps.put(keys, [self._node_clock()])

    def advance(self, rank: int, num_computed_tokens: int) -> None:
        self._clocks[rank] += num_computed_tokens

    def learn(self, match: Match, rank: int, num_hit_tokens: int) -> None:
        """Compares a request's hit with the match that it had when it was placed."""
        hits = np.clip(num_hit_tokens - match.starts, 0, lengths := match.lengths)
        was_there = np.isfinite(match.ages[:, rank])
        groups = match.age_groups[was_there, rank]
        expected = np.bincount(groups, lengths[was_there])
        tested = np.flatnonzero(expected)
        rates = np.bincount(groups, hits[was_there])[tested] / expected[tested]
        self._survival.observe(rates, tested)
        if (only_shared := ~was_there & (match.shared_chances > 0)).any():
            self._shared_survival.observe(hits[only_shared].sum() / lengths[only_shared].sum())

    def forget(self, rank: int) -> None:
        self._forgotten[rank], self._forgotten[-1] = self._clocks[rank], self._node_clock()

    def _node_clock(self) -> float:
        return float(self._clocks.sum())


def keys_to_stamp(prompt: Prompt, match: Match | None = None) -> Keys:
    """With a match, also the key at which the prompt forks, so that all ranks have the same one."""
    num_blocks = len(prompt.keys)
    ladder, last = _LADDER[num_blocks > _LADDER], num_blocks - _FROM_THE_END
    fork = ladder[:0] if match is None else match.blocks[-1:]
    blocks: Indices = np.concatenate((ladder, last[last >= 0], fork))
    return prompt.keys[blocks]


def _latest_from_here_on(stamps: Floats) -> Floats:
    """To use a prefix is to use all the shorter ones."""
    return np.maximum.accumulate(stamps[::-1])[::-1]
