"""Logs with a request in each row: token ids, a text, or a call of one of the chat APIs."""

import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from kvtide.replay import _anthropic, _responses
from kvtide.replay._calls import NO_GENERATION, require_generation, route_of
from kvtide.replay._fields import first_key, name_of, show, whole_number
from kvtide.replay._left_out import FatalError, LeftOut, Place, UnusableError
from kvtide.replay._messages import Message, parse_message, parse_messages
from kvtide.replay._reader import Fields, Settings, output_length
from kvtide.replay._requests import Row, Trace, digest, root_of
from kvtide.replay._times import Time, Timeline, time_of
from kvtide.replay._timing import by_clients, in_order, turn_by_turn
from kvtide.replay._tokenizer import Answer
from kvtide.replay._tokens import Prompt, TokenReader

# A row with one of these is a call of an API. A Completions prompt gets no chat template.
API_KEYS = ("model", "url", "max_tokens")
ID_KEYS = ("prompt_token_ids", "token_ids", "input_ids", "tokens")

_TEXT_KEYS = ("prompt_text", "input_text", "text_input", "inputs", "text")
_PROMPT_KEYS = (*ID_KEYS, "messages", "prompt", "input", *_TEXT_KEYS)
_OUTPUT_KEYS = ("output_token_ids", "output_ids")
_OUTPUT_TEXT_KEYS = ("output", "output_text", "completion", "generated_text")
# The keys of an answer's length. Some logs keep the answer's ids under them instead.
_LENGTH_KEYS = ("output_length", "output_tokens", "completion_tokens")
# A text under `input` is a call of the Responses API if it has one of these beside it.
_RESPONSES_KEYS = (
    *("instructions", "previous_response_id", "max_output_tokens", "reasoning", "tools", "store"),
    *("stream", "temperature", "output"),
)


class _Call(NamedTuple):
    fields: Fields
    place: Place
    number: int
    time: Time


class _Source(NamedTuple):
    """What is kept of the call from which a row came."""

    number: int
    time: Time
    session: str | None
    """Its session, in a dataset that has pauses in place of times."""


class LogReader(TokenReader):
    """A row has token ids, a text or messages, and perhaps the response."""

    contents = "token ids or text"

    def __init__(self, settings: Settings, left_out: LeftOut) -> None:
        super().__init__(settings, left_out)
        self._num_calls = 0
        self._sources: list[_Source] = []
        # Sentences for the report, each with a count of rows that fills its `{}`, if it has one.
        self._assumptions = Counter[str]()
        # A log often has no responses, but a chat's next request repeats the last answer.
        self._unanswered: list[tuple[int, bytes, Prompt]] = []
        self._repeated: dict[bytes, Answer] = {}
        # By the id of a response: the chat up to it, or until that is read, the calls that wait.
        self._histories: dict[str, list[Message]] = {}
        self._waiting: dict[str, list[_Call]] = defaultdict(list)
        # A model and a text under `input` are all that a call for an embedding has, too.
        self._maybe_embeddings: list[_Call] = []
        self._models: set[str] = set()

    @classmethod
    def recognizes(cls, fields: Fields) -> bool:
        return _prompt_key(fields) is not None

    def read(self, fields: Fields, place: Place) -> None:
        require_generation(fields)
        self._num_calls += 1
        call, key = _Call(fields, place, self._num_calls, time_of(fields)), _prompt_key(fields)
        if key is None:
            raise UnusableError("no prompt", "the row has no prompt")
        if "session_id" in fields:
            self._assumptions["Each row of a session holds its whole prompt."] += 1
        if key == "messages" and _is_of_responses(fields):
            self._read_responses(call._replace(fields={**fields, "input": fields[key]}))
        elif key == "messages" and _anthropic.is_anthropic(fields):
            chat = _anthropic.as_chat(fields, lambda: self.tokenizer.takes_later_system)
            self._read_chat(call._replace(fields=chat))
        elif key == "messages":
            self._read_chat(call)
        elif key == "input":
            self._read_input(call)
        else:
            self._read_prompts(call, key)

    def _add(self, call: _Call, row: Row) -> None:
        session = name_of(call.fields.get("session_id")) if "pre_gap" in call.fields else None
        self._sources.append(_Source(call.number, call.time, session))
        self._models.add(name_of(call.fields.get("model")))
        self.add(row)

    def _read_input(self, call: _Call) -> None:
        """`input` has the items of a call, its one message, a whole prompt, or what to embed."""
        fields, given = call.fields, call.fields["input"]
        is_of_a_trace = isinstance(fields.get("output"), str) or "output_length" in fields
        if isinstance(given, list) and any(isinstance(item, dict) for item in given):
            self._read_responses(call)
        elif is_of_a_trace or not first_key(fields, *API_KEYS, *_RESPONSES_KEYS):
            self._read_prompts(call, "input")
        elif first_key(fields, *_RESPONSES_KEYS) or _is_of_responses(fields):
            self._read_responses(call)
        elif isinstance(given, str) and "embed" not in name_of(fields.get("model")).lower():
            self._maybe_embeddings.append(call)
        else:
            raise _for_an_embedding(fields)

    def _read_responses(self, first: _Call) -> None:
        """Reads a call once the one that it continues is read, and then those that wait for it."""
        calls = [first]
        while calls:
            fields, history = (call := calls.pop()).fields, []
            if given := fields.get("previous_response_id"):
                if (previous := name_of(given)) not in self._histories:
                    self._waiting[previous].append(call)
                    continue
                history = self._histories[previous]
            try:
                chat = _responses.as_chat(fields, history)
                history = _responses.history_after(chat)
                self._read_chat(call._replace(fields=chat))
            except FatalError:
                raise
            except ValueError as error:
                self.left_out.add(call.place, error)
                continue
            for name in _responses.names_of(fields):
                self._histories[name] = history
                calls += self._waiting.pop(name, [])

    def _read_prompts(self, call: _Call, key: str) -> None:
        fields, rows = call.fields, []
        prompts, choices = self._prompts(key, fields), _choices(fields)
        for number, tokens in enumerate(prompts):
            # The lengths and ids beside several prompts are those of all their answers together.
            shared = fields if len(prompts) == 1 else {}
            choice = choices[number] if choices and len(prompts) in (1, len(choices)) else {}
            answer = _given_ids(shared, choice) or self._completion(choice)
            prompt = self.prompt_of(tokens, root_of(fields), key)
            rows.append(self.row_of(prompt, answer.of_length(_given_length(shared))))
        for row in rows:
            self._add(call, row)

    def _prompts(self, key: str, fields: Fields) -> list[Sequence[int]]:
        """The tokens of a row's prompt. A call of the Completions API can have several."""
        given, tokenizer = fields[key], self.tokenizer
        if key in ID_KEYS:
            return [_token_ids(key, given)]
        if key != "prompt" and isinstance(given, str):
            self._assumptions[f"A text under `{key}` is a whole prompt, with no template."] += 1
        elif isinstance(given, str) and first_key(fields, *API_KEYS) is None:  # noqa: SIM102
            if tokenizer.has_chat_template and not tokenizer.is_rendered(given):
                self._assumptions["Each prompt is a user's message, as in `vllm bench`."] += 1
                return [tokenizer.prompt([{"role": "user", "content": given}], {})]
        is_several = isinstance(given, list) and given and not _is_number(given[0])
        return [
            tokenizer.encode(prompt, add_special_tokens=True)
            if isinstance(prompt, str)
            else _token_ids(key, prompt)
            for prompt in (given if is_several else [given])
        ]

    def _completion(self, choice: Fields) -> Answer:
        """A completion's answer. Its text is ignored unless a prompt has needed the tokenizer."""
        if isinstance(text := choice.get("text"), str) and self.tokenizer.is_used:
            return Answer.written(self.tokenizer.encode(text))
        return Answer()

    def _read_chat(self, call: _Call) -> None:
        fields, root = call.fields, root_of(call.fields)
        messages, choice = parse_messages(fields), next(iter(_choices(fields)), {})
        prompt = self.prompt_of(self.tokenizer.prompt(messages, fields), root)
        answer = _given_ids(fields, choice) or self._reply(messages, choice, fields)
        row = self.row_of(prompt, answer.of_length(_given_length(fields)))
        replies = [number for number, said in enumerate(messages) if said["role"] == "assistant"]
        if replies and (last := replies[-1]):
            # A template can refuse a part of a chat that it takes as a whole.
            with suppress(UnusableError):
                earlier = self.tokenizer.answer(messages[:last], messages[last], fields)
                self._repeated[_name_of(root, messages[:last])] = earlier
        if not answer.length:
            self._unanswered.append((len(self.rows), _name_of(root, messages), prompt))
        self._add(call, row)
        if messages[-1]["role"] == "assistant":
            self._assumptions["Requests whose prompt ends with the assistant's message: {:,}."] += 1

    def _reply(self, messages: Sequence[Message], choice: Fields, request: Fields) -> Answer:
        if not isinstance(message := choice.get("message"), dict):
            return self._completion(choice)
        reply = parse_message({"role": "assistant", **message})
        return self.tokenizer.answer(messages, reply, request)

    def finish(self) -> Trace:
        self._read_the_rest()
        for number, name, prompt in self._unanswered:
            if (answer := self._repeated.get(name)) is not None:
                self._assumptions["An answer was what its chat's next request repeats."] += 1
                length = self.rows[number].request.num_output_tokens
                self.rows[number] = self.row_of(prompt, answer.of_length(length))
        assumptions = [sentence.format(count) for sentence, count in self._assumptions.items()]
        order = sorted(range(len(self.rows)), key=lambda number: self._sources[number].number)
        rows, sources = [self.rows[at] for at in order], [self._sources[at] for at in order]
        timeline = Timeline([source.time for source in sources])
        if not timeline.has_times and all(source.session for source in sources):
            sessions = defaultdict(list)
            for row, source in zip(rows, sources, strict=True):
                sessions[source.session].append(row)
            turns = list(map(turn_by_turn, sessions.values()))
            rows, timing = by_clients(turns, self.settings.concurrency)
            return self.trace_of(rows, *assumptions, timing)
        rows, arrivals = timeline.sort(rows)
        rows, timing = in_order(rows, self.settings.token_block_size, self.settings.concurrency)
        trace = self.trace_of(rows, *assumptions, timing)
        return replace(trace, arrivals=arrivals, warnings=list(timeline.warnings()))

    def _read_the_rest(self) -> None:
        """Settles the calls that depend on rows which might have come later."""
        chatting = set(self._models)
        for call in self._maybe_embeddings:
            is_continued = not _responses.names_of(call.fields).isdisjoint(self._waiting)
            if is_continued or not chatting or name_of(call.fields.get("model")) in chatting:
                self._assumptions["A model and an `input` alone are a call for a response."] += 1
                self._read_responses(call)
            else:
                self.left_out.add(call.place, _for_an_embedding(call.fields))
        for name, calls in self._waiting.items():
            detail = f"no usable row has the response {show(name)}, which this one continues"
            for call in calls:
                self.left_out.add(call.place, UnusableError("earlier turn missing", detail))


def _for_an_embedding(fields: Fields) -> UnusableError:
    model = show(fields.get("model"))
    return UnusableError(NO_GENERATION, f"the model {model} gets only an input, as for embeddings")


def _is_of_responses(fields: Fields) -> bool:
    is_called = any(route.rstrip("/").endswith("responses") for route in route_of(fields))
    return is_called or _responses.has_items(fields.get("messages"))


def _prompt_key(fields: Fields) -> str | None:
    """The key of a row's prompt. Another of these keys may hold a count, as `tokens` often does."""
    return next((key for key in _PROMPT_KEYS if isinstance(fields.get(key), list | str)), None)


def _choices(fields: Fields) -> list[Fields]:
    """A response's choices. Those of a multiple-choice question are texts, and do not count."""
    if isinstance(given := fields.get("choices"), list):
        return [choice for choice in given if isinstance(choice, dict)]
    if isinstance(output := fields.get("output"), dict) and output.get("role") == "assistant":
        return [{"message": output}]
    texts = [fields[key] for key in _OUTPUT_TEXT_KEYS if isinstance(fields.get(key), str)]
    return [{"text": text} for text in texts[:1]]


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
