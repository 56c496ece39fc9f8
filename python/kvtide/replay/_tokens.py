"""Traces whose tokens are known: token ids, OpenAI requests, `vllm bench` prompts and ShareGPT."""

import json
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvtide.replay._fields import first_key, objects, one_of, show, whole_number
from kvtide.replay._reader import Fields, Place, Reader, Settings, Timestamps, output_length
from kvtide.replay._requests import MAX_PROMPT_TOKENS, ROOT, Request, Row, Trace, digest, root_of
from kvtide.replay._timing import by_clients, in_order, turn_by_turn
from kvtide.replay._tokenizer import Message, Tokenizer, parse_message, parse_messages

TOKEN_KEYS = ("prompt_token_ids", "token_ids", "input_ids", "tokens", "prompt")

_OUTPUT_KEYS = ("output_token_ids", "output_ids")
_LENGTH_KEYS = ("output_length", "output_tokens", "completion_tokens")
# A row with one of these is a call of the Completions API, whose prompt gets no chat template.
_API_KEYS = ("model", "url", "max_tokens")
_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "assistant"], "assistant"),
    "system": "system",
}


class _Prompt(NamedTuple):
    """A prompt, with what it takes to hash an answer after it."""

    length: int
    whole_blocks: list[bytes]
    parent: bytes
    """The digest before `tail`."""
    tail: "array[int]"


class _Answer(NamedTuple):
    tokens: Sequence[int] = ()
    """Its leading tokens, as far as they are known."""
    length: int = 0


class _TokenReader(Reader):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.tokenizer = Tokenizer(settings.tokenizer)

    def prompt_of(self, tokens: Sequence[int], root: bytes, name: str = "the prompt") -> _Prompt:
        length = whole_number(f"the length of {name}", len(tokens), 1, MAX_PROMPT_TOKENS)
        ids, end = array("I", tokens), length - length % self.settings.token_block_size
        whole_blocks = self._chain(ids[:end], root)
        return _Prompt(length, whole_blocks, whole_blocks[-1] if end else root, ids[end:])

    def row_of(self, prompt: _Prompt, answer: _Answer) -> Row:
        rest = self._chain(prompt.tail + array("I", answer.tokens), prompt.parent)
        request = Request(prompt.length, answer.length, prompt.whole_blocks + rest)
        return Row(request, prompt.length + len(answer.tokens))

    def _chain(self, ids: "array[int]", parent: bytes) -> list[bytes]:
        size = self.settings.token_block_size
        blocks = (ids[start : start + size].tobytes() for start in range(0, len(ids), size))
        return self.prefixes.of(blocks, parent)

    def trace_of(self, rows: list[Row], *assumptions: str) -> Trace:
        if self.tokenizer.is_used:
            assumptions = (f"Text is tokenized as by {self.tokenizer.name!r}.", *assumptions)
        return Trace(rows, self.settings.token_block_size, assumptions)


class RequestReader(_TokenReader):
    """A request in each row, as token ids, as a text or as messages, and perhaps its response."""

    contents = "token ids or text"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._times = Timestamps()
        self._assumptions: dict[str, None] = {}
        # A log often has no responses, but a chat's next request repeats the last answer.
        self._unanswered: list[tuple[int, bytes, _Prompt]] = []
        self._repeated: dict[bytes, Sequence[int]] = {}

    def read(self, fields: Fields, place: Place) -> None:
        root, choices = root_of(fields), objects("choices", fields.get("choices") or [])
        key = first_key(fields, *TOKEN_KEYS[:-1], "messages", "prompt")
        if key == "messages":
            self._times.add(fields, place)
            self._read_chat(fields, root, choices[0] if choices else {})
            return
        assert key is not None, "the row was given to this reader for one of these keys"
        prompts = self._prompts(key, fields)
        for number, tokens in enumerate(prompts):
            self._times.add(fields, place)
            # The lengths and ids beside several prompts are those of all their answers together.
            shared = fields if len(prompts) == 1 else {}
            is_matched = choices and len(prompts) in (1, len(choices))
            answer = self._answer(shared, choices[number] if is_matched else {})
            self.add(self.row_of(self.prompt_of(tokens, root, key), answer))

    def _prompts(self, key: str, fields: Fields) -> list[Sequence[int]]:
        """The tokens of a row's prompt. A call of the Completions API can have several."""
        given = fields[key]
        if key != "prompt":
            return [_token_ids(key, given)]
        is_bench = isinstance(given, str) and first_key(fields, *_API_KEYS) is None
        if is_bench and self.tokenizer.has_chat_template:
            self._assumptions["Each prompt is a user's message, as in `vllm bench`."] = None
            return [self.tokenizer.prompt([{"role": "user", "content": given}], {})]
        is_several = isinstance(given, list) and given and not _is_number(given[0])
        return [
            self.tokenizer.encode(it, add_special_tokens=True)
            if isinstance(it, str)
            else _token_ids(key, it)
            for it in (given if is_several else [given])
        ]

    def _read_chat(self, fields: Fields, root: bytes, choice: Fields) -> None:
        messages = parse_messages(fields["messages"])
        prompt = self.prompt_of(self.tokenizer.prompt(messages, fields), root)
        answer = self._answer(fields, choice, messages)
        if not (answer.tokens or choice):
            self._unanswered.append((len(self.rows), _name_of(root, messages), prompt))
        self.add(self.row_of(prompt, answer))
        replies = [number for number, it in enumerate(messages) if it["role"] == "assistant"]
        if replies and (last := replies[-1]) and not choice:
            tokens = self.tokenizer.answer(messages[:last], messages[last], fields)
            self._repeated[_name_of(root, messages[:last])] = array("I", tokens)

    def _answer(self, fields: Fields, choice: Fields, messages: Sequence[Message] = ()) -> _Answer:
        length = output_length(fields, *_LENGTH_KEYS)
        given = {
            "token_ids": choice.get("token_ids"),
            **{it: fields.get(it) for it in _OUTPUT_KEYS},
        }
        if key := first_key(given, *given):
            ids = _token_ids(key, given[key])
            return _Answer(ids, max(length, len(ids)))
        if messages and isinstance(choice.get("message"), dict):
            reply = parse_message({"role": "assistant", **choice["message"]})
            tokens = self.tokenizer.answer(messages, reply, fields)
            if first_key(reply, "reasoning", "reasoning_content"):
                # The model wrote its reasoning first, which the next prompt leaves out.
                return _Answer((), length or len(tokens) + 1)
        elif isinstance(choice.get("text"), str) and self.tokenizer.name is not None:
            tokens = self.tokenizer.encode(choice["text"])
        else:
            return _Answer((), length)
        return _written(tokens, length)

    def finish(self) -> Trace:
        for number, name, prompt in self._unanswered:
            if tokens := self._repeated.get(name):
                self._assumptions["An answer was what its chat's next request repeats."] = None
                length = self.rows[number].request.num_output_tokens
                self.rows[number] = self.row_of(prompt, _written(tokens, length))
        unit, concurrency = self.settings.token_block_size, self.settings.concurrency
        rows, timing = in_order(self._times.sort(self.rows), unit, concurrency)
        return self.trace_of(rows, *self._assumptions, timing)


class ShareGptReader(_TokenReader):
    """A whole conversation in each row. Each answer has a request, as has a last question."""

    contents = "a ShareGPT conversation"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._conversations: list[list[Row]] = []

    def read(self, fields: Fields, place: Place) -> None:
        messages: list[Message] = []
        first = len(self.rows)
        for message in map(_from_sharegpt, objects("conversations", fields["conversations"])):
            if message["role"] == "assistant" and not any(it["role"] == "user" for it in messages):
                continue  # Conversations that were split by length can start with an answer.
            if message["role"] == "assistant" and messages[-1]["role"] == "user":
                self._ask(messages, _written(self.tokenizer.encode(message["content"])))
            messages.append(message)
        if messages and messages[-1]["role"] == "user":
            self._ask(messages, _Answer())
        self._conversations.append(turn_by_turn(self.rows[first:]))

    def _ask(self, messages: Sequence[Message], answer: _Answer) -> None:
        self.add(self.row_of(self.prompt_of(self.tokenizer.prompt(messages, {}), ROOT), answer))

    def finish(self) -> Trace:
        return self.trace_of(*by_clients(self._conversations, self.settings.concurrency))


def _from_sharegpt(turn: Fields) -> Message:
    speaker, text = turn.get("from", turn.get("role")), turn.get("value", turn.get("content"))
    role = _ROLES[one_of("a turn's speaker", speaker, _ROLES)]
    if not isinstance(text, str):
        raise ValueError(f"the value of a turn must be a text, got {show(text)}")
    return {"role": role, "content": text}


def _written(tokens: Sequence[int], length: int = 0) -> _Answer:
    """An answer that is known from its text. One more token, which no text shows, stopped it."""
    return _Answer(tokens[: length or None], length or len(tokens) + 1)


def _name_of(root: bytes, messages: Sequence[Message]) -> bytes:
    return digest(root + json.dumps(messages, sort_keys=True).encode())


def _is_number(value: object) -> bool:
    return value.strip().isdecimal() if isinstance(value, str) else not isinstance(value, list)


def _token_ids(key: str, ids: Any) -> "array[int]":
    if not isinstance(ids, list):
        raise ValueError(f"{key} must be a list of ids, got {show(ids)}")
    try:
        return array("I", ids)
    except (TypeError, OverflowError):
        return array("I", [whole_number(f"an id in {key}", it, 0, 2**32 - 1) for it in ids])
