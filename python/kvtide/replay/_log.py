"""Logs with a request in each row: token ids, OpenAI requests, and `vllm bench` prompts."""

import json
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Any

from kvtide.replay._fields import first_key, show, whole_number
from kvtide.replay._messages import Message, parse_message, parse_messages
from kvtide.replay._reader import Fields, Place, Settings, Timestamps, output_length
from kvtide.replay._requests import Trace, digest, root_of
from kvtide.replay._timing import in_order
from kvtide.replay._tokenizer import Answer
from kvtide.replay._tokens import Prompt, TokenReader

# A row with one of these is a call of an API. A Completions prompt gets no chat template.
API_KEYS = ("model", "url", "max_tokens")
ID_KEYS = ("prompt_token_ids", "token_ids", "input_ids", "tokens")

_PROMPT_KEYS = (*ID_KEYS, "messages", "prompt")
_OUTPUT_KEYS = ("output_token_ids", "output_ids")
# The keys of an answer's length. Some logs keep the answer's ids under them instead.
_LENGTH_KEYS = ("output_length", "output_tokens", "completion_tokens")


class LogReader(TokenReader):
    """A row has token ids, a text or messages, and perhaps the response."""

    contents = "token ids or text"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._times = Timestamps()
        # Sentences for the report, each with a count of rows that fills its `{}`, if it has one.
        self._assumptions = Counter[str]()
        # A log often has no responses, but a chat's next request repeats the last answer.
        self._unanswered: list[tuple[int, bytes, Prompt]] = []
        self._repeated: dict[bytes, Answer] = {}

    @classmethod
    def recognizes(cls, fields: Fields) -> bool:
        return first_key(fields, *_PROMPT_KEYS) is not None

    def read(self, fields: Fields, place: Place) -> None:
        if _has_failed(fields):
            self._assumptions["Requests that failed never ran, and are left out: {:,}."] += 1
            return
        if fields.get("session_id") is not None:
            self._assumptions["Each row of a session holds its whole prompt."] += 1
        key, root, choices = _prompt_key(fields), root_of(fields), _choices(fields)
        if key == "messages":
            self._times.add(fields, place)
            self._read_chat(fields, root, choices[0] if choices else {})
            return
        prompts = self._prompts(key, fields)
        for number, tokens in enumerate(prompts):
            self._times.add(fields, place)
            # The lengths and ids beside several prompts are those of all their answers together.
            shared = fields if len(prompts) == 1 else {}
            choice = choices[number] if choices and len(prompts) in (1, len(choices)) else {}
            answer = _given_ids(shared, choice) or self._completion(choice)
            prompt = self.prompt_of(tokens, root, key)
            self.add(self.row_of(prompt, answer.of_length(_given_length(shared))))

    def _prompts(self, key: str, fields: Fields) -> list[Sequence[int]]:
        """The tokens of a row's prompt. A call of the Completions API can have several."""
        given = fields[key]
        if key != "prompt":
            return [_token_ids(key, given)]
        is_bench = isinstance(given, str) and first_key(fields, *API_KEYS) is None
        if is_bench and self.tokenizer.has_chat_template:
            self._assumptions["Each prompt is a user's message, as in `vllm bench`."] += 1
            return [self.tokenizer.prompt([{"role": "user", "content": given}], {})]
        is_several = isinstance(given, list) and given and not _is_number(given[0])
        return [
            self.tokenizer.encode(it, add_special_tokens=True)
            if isinstance(it, str)
            else _token_ids(key, it)
            for it in (given if is_several else [given])
        ]

    def _completion(self, choice: Fields) -> Answer:
        """A completion's answer. Its text is ignored unless a prompt has needed the tokenizer."""
        if isinstance(text := choice.get("text"), str) and self.tokenizer.is_used:
            return Answer.written(self.tokenizer.encode(text))
        return Answer()

    def _read_chat(self, fields: Fields, root: bytes, choice: Fields) -> None:
        messages = parse_messages(fields)
        prompt = self.prompt_of(self.tokenizer.prompt(messages, fields), root)
        answer = _given_ids(fields, choice) or self._reply(messages, choice, fields)
        if not answer.length:
            self._unanswered.append((len(self.rows), _name_of(root, messages), prompt))
        self.add(self.row_of(prompt, answer.of_length(_given_length(fields))))
        if messages[-1]["role"] == "assistant":
            self._assumptions["Requests whose prompt ends with the assistant's message: {:,}."] += 1
        replies = [number for number, it in enumerate(messages) if it["role"] == "assistant"]
        if replies and (last := replies[-1]):
            earlier = self.tokenizer.answer(messages[:last], messages[last], fields)
            self._repeated[_name_of(root, messages[:last])] = earlier

    def _reply(self, messages: Sequence[Message], choice: Fields, request: Fields) -> Answer:
        if not isinstance(message := choice.get("message"), dict):
            return self._completion(choice)
        reply = parse_message({"role": "assistant", **message})
        return self.tokenizer.answer(messages, reply, request)

    def finish(self) -> Trace:
        for number, name, prompt in self._unanswered:
            if (answer := self._repeated.get(name)) is not None:
                self._assumptions["An answer was what its chat's next request repeats."] += 1
                length = self.rows[number].request.num_output_tokens
                self.rows[number] = self.row_of(prompt, answer.of_length(length))
        unit, concurrency = self.settings.token_block_size, self.settings.concurrency
        rows, timing = in_order(self._times.sort(self.rows), unit, concurrency)
        assumptions = [sentence.format(count) for sentence, count in self._assumptions.items()]
        return self.trace_of(rows, *assumptions, *self._times.assumptions(), timing)


def _has_failed(fields: Fields) -> bool:
    status = fields.get("status_code", fields.get("status"))
    is_error_status = type(status) is int and 400 <= status < 600
    return is_error_status or (isinstance(fields.get("error"), dict) and bool(fields["error"]))


def _prompt_key(fields: Fields) -> str:
    """The key of a row's prompt. Another of these keys may hold a count, as `tokens` often does."""
    keys = [key for key in _PROMPT_KEYS if fields.get(key) is not None]
    return next((key for key in keys if isinstance(fields[key], list | str)), keys[0])


def _choices(fields: Fields) -> list[Fields]:
    """A response's choices. Those of a multiple-choice question are texts, and do not count."""
    given = fields.get("choices")
    return [it for it in given if isinstance(it, dict)] if isinstance(given, list) else []


def _given_ids(fields: Fields, choice: Fields) -> Answer | None:
    given = {"token_ids": choice.get("token_ids"), **{it: fields.get(it) for it in _OUTPUT_KEYS}}
    given |= {it: fields[it] for it in _LENGTH_KEYS if isinstance(fields.get(it), list)}
    if (key := first_key(given, *given)) is None:
        return None
    ids = _token_ids(key, given[key])
    return Answer(ids, len(ids), is_exact=True)


def _given_length(fields: Fields) -> int:
    keys = (it for it in _LENGTH_KEYS if not isinstance(fields.get(it), list))
    return output_length(fields, *keys)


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
