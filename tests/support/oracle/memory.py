"""The device's blocks, and the tokens that they are checked against."""

from dataclasses import dataclass, field
from itertools import accumulate

# More than any hash, and a multiple of the number of tokens.
_SPAN = 3 << 64


class WrongReadError(AssertionError):
    pass


class BadChunkError(AssertionError):
    pass


def fingerprints(tokens, start=0):
    """`start`, and then one for each prefix of the tokens that follow it."""
    if weights := (start + _SPAN // 2) // _SPAN * _SPAN:
        return [weights + prefix for prefix in fingerprints(tokens, start - weights)]
    return list(accumulate(tokens, lambda prefix, token: hash((prefix, token)), initial=start))


def empty_prefix(version):
    """Each version of the weights has fingerprints of its own, and gives the same answers."""
    return version * _SPAN


def next_token(fingerprint):
    """The model has few tokens, so that answers and prompts often coincide."""
    return fingerprint % 3


def continuation(prompt, num_tokens):
    """What the model answers."""
    answer, prefix = [], fingerprints(prompt)[-1]
    for _ in range(num_tokens):
        answer.append(next_token(prefix))
        prefix = fingerprints(answer[-1:], prefix)[-1]
    return answer


@dataclass
class Sequence:
    """What the worker remembers of a request."""

    name: str
    rows: list[list[int]]
    prefixes: list[int]
    """By length: the fingerprint of each prefix of its tokens, and of its drafts during a step."""
    num_prompt_tokens: int
    num_computed: int
    first_computed: int = 0
    """Where this admission started."""
    replayed: range = range(0)
    """The end of its hit, which it computes again for a window that is not cached."""
    num_accepted: int = 1
    state_column: dict[int, int] = field(default_factory=dict)
    num_replayed: dict[int, int] = field(default_factory=dict)
    """By group: accepted drafts that are in its records, and not yet in its state."""
    touched: set[int] = field(default_factory=set)
    """The blocks that its latest step used."""


@dataclass
class Chunk:
    """A sequence's part in one step."""

    sequence: Sequence
    start: int
    end: int
    length: int
    """The sequence's length without drafts."""
    checkpoints: dict[int, tuple[int, int]]
    """By group: the offset of the state that the scheduler wants saved, and the block for it."""

    @property
    def is_decode(self):
        return self.start > 0 and self.start + 1 == self.length


class Memory:
    """A block is a dict of each layer's contents. One that is missing holds poison."""

    def __init__(self, needs_zeroing):
        self.blocks = {}
        self._needs_zeroing = needs_zeroing

    def zero(self, block):
        self.blocks[block] = {}

    def copy(self, source, destination):
        contents = self.blocks.get(source, {})
        self.blocks[destination] = {layer: slots[:] for layer, slots in contents.items()}

    def poison(self, block):
        del self.blocks[block]

    def read(self, block, layer):
        return self.blocks.get(block, {}).get(layer, [])

    def replace(self, block, layer, contents):
        assert block, "the null block was written to"
        self.blocks[block] = {layer: contents}

    def slots(self, block, layer):
        """Attention slots to write to. All groups share the memory, each with its own layout."""
        assert block, "the null block was written to"
        contents = self.blocks.get(block)
        if contents is None or any(other.group != layer.group for other in contents):
            # A kernel reads whole blocks, and masking does not hide another layout's NaN.
            if self._needs_zeroing:
                raise WrongReadError(f"block {block} was not zeroed")
            contents = self.blocks[block] = {}
        if layer not in contents:
            contents[layer] = [None] * layer.block_size
        return contents[layer]
