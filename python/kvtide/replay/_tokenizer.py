"""Text and chats as token ids, through a model's own tokenizer and chat template."""

import json
import os
from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from kvtide.replay._fields import first_line, show
from kvtide.replay._left_out import FatalError, UnusableError
from kvtide.replay._messages import Message, parse_tools, without_developer_role

_TEMPLATE_ARGUMENTS = ("tools", "documents", "reasoning_effort")


class Answer(NamedTuple):
    tokens: Sequence[int] = ()
    """Its leading tokens, as far as they are known."""
    length: int = 0
    is_exact: bool = False
    """Whether the tokens are the model's own, and not those of its text."""

    @classmethod
    def written(cls, tokens: Sequence[int]) -> "Answer":
        """An answer that is known from its text. Its length counts the stop token too."""
        return cls(array("I", tokens), len(tokens) + 1)

    def of_length(self, length: int) -> "Answer":
        """The same answer with the length that the trace states, unless that is 0."""
        if self.is_exact or not length:
            return self._replace(length=max(self.length, length))
        return Answer(self.tokens[:length], length)


class Tokenizer:
    """It loads at its first use, so that a trace with no text needs no transformers."""

    def __init__(self, name: str | None) -> None:
        self.name = name
        self.is_used = self._has_dropped_tools = False

    @cached_property
    def _loaded(self) -> Any:
        if self.name is None:
            raise FatalError(
                "it has text, which needs the model's tokenizer. Give --model or --tokenizer, "
                "with a folder or a name on the Hugging Face Hub"
            )
        if find_spec("transformers") is None or find_spec("jinja2") is None:
            raise FatalError(
                "text needs the extra kvtide[text]: run `pip install transformers jinja2`"
            )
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
            raise FatalError(f"{source!r} gave no tokenizer ({cause}). {advice}") from None
        # From a lone config.json, transformers makes a tokenizer that has only special tokens.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise FatalError(f"{source!r} has no tokenizer files. {advice}")
        self.is_used = True
        return tokenizer

    @property
    def has_chat_template(self) -> bool:
        return bool(self._loaded.chat_template)

    @cached_property
    def takes_later_system(self) -> bool:
        """Whether the chat template allows a system message after a user's."""
        try:
            messages = [{"role": role, "content": "a"} for role in ("system", "user") * 2]
            self._render(messages, {}, opens_answer=False)
        except UnusableError:
            return False
        return True

    def is_rendered(self, text: str) -> bool:
        """Whether a text has been through a chat template, and so starts with a special token."""
        return text.startswith(self._added_tokens)

    @cached_property
    def _added_tokens(self) -> tuple[str, ...]:
        return tuple(token for token in self._loaded.get_added_vocab() if token.strip())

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
    ) -> Answer:
        """What the model wrote for `reply`."""
        reasoning, calls = reply.get("reasoning", ""), reply.get("tool_calls", [])
        if not (reasoning or calls):
            return Answer.written(self.encode(reply["content"]))
        # Only the template knows how this model writes its reasoning and its calls.
        before = self._render(messages, request, opens_answer=True)
        after = self._render([*messages, reply], request, opens_answer=False)
        if after.startswith(before) and reasoning.strip() in (text := after[len(before) :]):
            return Answer.written(self.encode(text.rstrip())[:-1])
        # The template rewrites the answer, so no later prompt can hit it. Only its length counts.
        parts = [reasoning, reply["content"], *(json.dumps(it.get("function")) for it in calls)]
        return Answer((), len(self.encode("".join(parts))) + 1)

    def assumptions(self) -> Iterator[str]:
        if self.is_used:
            yield f"Text is tokenized as by {self.name!r}."
        if self._has_dropped_tools:
            yield "Its chat template has no place for tools, so they take no tokens."

    def _mentions(self, *words: str) -> bool:
        """Whether the chat template has one of these. A model can have several templates."""
        given = self._loaded.chat_template
        templates = given.values() if isinstance(given, dict) else [given]
        return any(word in template for word in words for template in templates)

    def _render(
        self,
        messages: Sequence[Message],
        request: Mapping[str, Any],
        opens_answer: bool,
        continues: bool = False,
    ) -> str:
        if not self.has_chat_template:
            raise FatalError(f"it has a chat, and {self.name!r} has no chat template")
        extra = request.get("chat_template_kwargs") or {}
        if not isinstance(extra, dict):
            raise ValueError(f"chat_template_kwargs must be an object, got {show(extra)}")
        arguments = {key: request[key] for key in _TEMPLATE_ARGUMENTS if request.get(key)}
        if "tools" in arguments:
            arguments["tools"] = parse_tools(arguments["tools"])
        if effort := arguments.get("reasoning_effort"):
            arguments["enable_thinking"] = effort != "none"
        self._has_dropped_tools |= "tools" in arguments and not self._mentions("tools")
        if not self._mentions('"developer"', "'developer'"):
            messages = without_developer_role(messages)
        # A file must not bring a template of its own, nor change what the call returns.
        fixed = {"chat_template": None, "tokenize": False, "return_dict": False}
        ending = {"add_generation_prompt": opens_answer, "continue_final_message": continues}
        try:
            return str(
                self._loaded.apply_chat_template(messages, **arguments | extra | fixed | ending)
            )
        except Exception as error:  # A template can raise anything.
            detail = f"the chat template refuses it ({first_line(error)})"
            raise UnusableError("refused by the chat template", detail) from None
