"""What the readers of token ids and of text share: from tokens to the digests of their prefixes."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from kvtide.replay._fields import whole_number
from kvtide.replay._left_out import LeftOut
from kvtide.replay._reader import Reader, Settings
from kvtide.replay._requests import MAX_PROMPT_TOKENS, Request, Row, Trace
from kvtide.replay._tokenizer import Answer, Tokenizer


class Prompt(NamedTuple):
    """A hashed prompt, with the unhashed tail from which its answer's hashes continue."""

    length: int
    whole_blocks: list[bytes]
    parent: bytes
    """The digest before `tail`."""
    tail: "array[int]"


class TokenReader(Reader):
    is_strict = False

    def __init__(self, settings: Settings, left_out: LeftOut) -> None:
        super().__init__(settings, left_out)
        self.tokenizer = Tokenizer(settings.tokenizer)

    def prompt_of(self, tokens: Sequence[int], root: bytes, name: str = "the prompt") -> Prompt:
        length = whole_number(f"the length of {name}", len(tokens), 1, MAX_PROMPT_TOKENS)
        ids, end = array("I", tokens), length - length % self.settings.token_block_size
        whole_blocks = self._chain(ids[:end], root)
        return Prompt(length, whole_blocks, whole_blocks[-1] if end else root, ids[end:])

    def row_of(self, prompt: Prompt, answer: Answer) -> Row:
        rest = self._chain(prompt.tail + array("I", answer.tokens), prompt.parent)
        request = Request(prompt.length, answer.length, prompt.whole_blocks + rest)
        return Row(request, prompt.length + len(answer.tokens))

    def _chain(self, ids: "array[int]", parent: bytes) -> list[bytes]:
        size = self.settings.token_block_size
        blocks = (ids[start : start + size].tobytes() for start in range(0, len(ids), size))
        return self.prefixes.of(blocks, parent)

    def trace_of(self, rows: list[Row], *assumptions: str) -> Trace:
        unit = self.settings.token_block_size
        return Trace(rows, unit, (*self.tokenizer.assumptions(), *assumptions))
