"""From a trace, which does not say who sent what, to the conversations that clients go through.

A request continues the latest one whose *anchor* it has. An anchor is the block three quarters into
a prompt, since agents rewrite the ends of their histories. It is never in a prefix from which many
prompts part, such as a long system prompt, or all requests would seem one conversation.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, pairwise

from kvtide.replay._geometry import Geometry
from kvtide.replay._prompts import hash_prompts
from kvtide.replay._requests import Trace, digest
from kvtide.simulate._clients import Turn

Conversation = list[Turn]

# A prefix with this many different next blocks is no single conversation's.
_MANY_BRANCHES = 8


def turns_of(trace: Trace, geometry: Geometry) -> list[Turn]:
    """A turn for each row. One whose answer has no length gets a single token."""
    prompts = hash_prompts(trace, geometry)
    return [Turn(prompt.length, prompt.hashes, prompt.num_decoded + 1) for prompt in prompts]


def group_turns(turns: Sequence[Turn], hash_size: int) -> list[list[int]]:
    """The indices of each conversation's turns."""
    prompts = [turn.hashes[: turn.num_tokens // hash_size] for turn in turns]
    branches = defaultdict[bytes, set[bytes]](set)
    for hashes in prompts:
        for parent, child in pairwise(hashes):
            branches[parent].add(child)
    forks = {parent for parent, children in branches.items() if len(children) >= _MANY_BRANCHES}

    groups: list[list[int]] = []
    by_anchor: dict[bytes, list[int]] = {}
    for index, hashes in enumerate(prompts):
        continued = (by_anchor.pop(block) for block in reversed(hashes) if block in by_anchor)
        if (group := next(continued, None)) is None:
            groups.append(group := [])
        group.append(index)
        after_forks = (depth for depth, block in enumerate(hashes, 1) if block in forks)
        if (anchor := max([len(hashes) * 3 // 4 - 1, 0, *after_forks])) < len(hashes):
            by_anchor[hashes[anchor]] = group
    return groups


def conversations_in(trace: Trace, geometry: Geometry) -> list[Conversation]:
    turns = turns_of(trace, geometry)
    return [[turns[index] for index in group] for group in group_turns(turns, geometry.hash_size)]


def common_blocks(conversations: Sequence[Conversation]) -> set[bytes]:
    """The blocks that most conversations begin with."""
    counts = Counter(block for turns in conversations for block in turns[0].hashes)
    return {block for block, times in counts.items() if times > max(len(conversations) / 2, 1)}


def in_laps(conversations: Sequence[Conversation], kept: set[bytes]) -> Iterator[Conversation]:
    """The conversations over and over. Each lap has new contents, but for the `kept` blocks."""
    yield from conversations
    for lap in count(1):
        for conversation in conversations:
            blocks = {block for turn in conversation for block in turn.hashes}
            renamed = {block: digest(b"lap %d of %b" % (lap, block)) for block in blocks - kept}
            yield [
                turn._replace(hashes=[renamed.get(block, block) for block in turn.hashes])
                for turn in conversation
            ]
