"""Text and chats as token ids, through a model's own tokenizer and chat template."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kvtide.replay._fields import first_line, objects, one_of, show

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_TEXT_PARTS = ("text", "input_text", "output_text")
_TEMPLATE_ARGUMENTS = ("tools", "documents", "reasoning_effort")


class Tokenizer:
    """It loads at its first use, so that a trace with no text needs no transformers."""

    def __init__(self, name: str | None) -> None:
        self.name = name
        self.is_used = False

    @cached_property
    def _loaded(self) -> Any:
        if self.name is None:
            raise ValueError(
                "it has text, which needs the model's tokenizer. Give --model or --tokenizer, "
                "with a folder or a name on the Hugging Face Hub"
            )
        if find_spec("transformers") is None or find_spec("jinja2") is None:
            raise ValueError("text needs a tokenizer: run `pip install transformers jinja2`")
        # transformers would otherwise warn that it has no torch to run a model with.
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        from transformers import AutoTokenizer

        path = Path(self.name).expanduser()
        source = str(path.parent if path.is_file() else path) if path.exists() else self.name
        advice = "Give --tokenizer, with a folder or a name on the Hugging Face Hub"
        try:
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except Exception as error:  # The errors differ by tokenizer and by version.
            cause = first_line(error)
            raise ValueError(f"{source!r} gave no tokenizer ({cause}). {advice}") from None
        # From a lone config.json, transformers makes a tokenizer that has only special tokens.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise ValueError(f"{source!r} has no tokenizer files. {advice}")
        self.is_used = True
        return tokenizer

    @property
    def has_chat_template(self) -> bool:
        return bool(self._loaded.chat_template)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the text is not valid UTF-8 at {show(text[error.start :])}. Save it as UTF-8"
            ) from None
        encoded = self._loaded(text, add_special_tokens=add_special_tokens, verbose=False)
        return list(encoded["input_ids"])

    def prompt(self, messages: Sequence[Message], request: Mapping[str, Any]) -> list[int]:
        """The tokens that vLLM would make of a chat request."""
        continues = bool(request.get("continue_final_message"))
        opens_answer = not continues and request.get("add_generation_prompt") is not False
        return self.encode(self._render(messages, request, opens_answer, continues))

    def answer(
        self, messages: Sequence[Message], reply: Message, request: Mapping[str, Any]
    ) -> list[int]:
        """The tokens that the model wrote for `reply`, less the one that stopped it."""
        if not reply.get("tool_calls"):
            return self.encode(reply["content"])
        # Only the template knows how this model writes a call.
        before = self._render(messages, request, opens_answer=True)
        after = self._render([*messages, reply], request, opens_answer=False)
        return self.encode(after[len(before) :].rstrip())[:-1] if after.startswith(before) else []

    def _render(
        self,
        messages: Sequence[Message],
        request: Mapping[str, Any],
        opens_answer: bool,
        continues: bool = False,
    ) -> str:
        if not self.has_chat_template:
            raise ValueError(f"it has a chat, and {self.name!r} has no chat template")
        extra = request.get("chat_template_kwargs") or {}
        if not isinstance(extra, dict):
            raise ValueError(f"chat_template_kwargs must be an object, got {show(extra)}")
        arguments = {key: request[key] for key in _TEMPLATE_ARGUMENTS if request.get(key)}
        # A file must not bring a template of its own, nor change what the call returns.
        fixed = {"chat_template": None, "tokenize": False, "return_dict": False}
        ending = {"add_generation_prompt": opens_answer, "continue_final_message": continues}
        try:
            return str(
                self._loaded.apply_chat_template(messages, **arguments | extra | fixed | ending)
            )
        except Exception as error:  # A template can raise anything.
            raise ValueError(f"the chat template refuses it ({first_line(error)})") from None


def parse_messages(value: object) -> list[Message]:
    """OpenAI's messages in the form that chat templates take."""
    if not (messages := objects("messages", value)):
        raise ValueError("messages is empty")
    return [parse_message(it) for it in messages]


def parse_message(given: Mapping[str, Any]) -> Message:
    message = {key: value for key, value in given.items() if value not in (None, [])}
    message["role"] = one_of("a message's role", given.get("role"), _ROLES)
    message["content"] = _text(given.get("content"))
    if "tool_calls" in message:
        message["tool_calls"] = [_call(it) for it in objects("tool_calls", message["tool_calls"])]
    return message


def _text(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = objects("content", content)
    for part in parts:
        if part.get("type") not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise ValueError(
                f"replay cannot count the tokens of a part of the type {show(part.get('type'))}. "
                'The option "record" has a server write a trace of any traffic'
            )
    return "\n".join(part["text"] for part in parts)


def _call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """The API has a call's arguments as JSON text, and templates take them parsed."""
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        function = call["function"]
        return {**call, "function": {**function, "arguments": json.loads(function["arguments"])}}
    return call
