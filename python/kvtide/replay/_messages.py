"""A request's messages, in the form in which vLLM gives them to a chat template."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from kvtide.replay._fields import objects, one_of, parsed_if_json, show

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_TEXT_PARTS = ("text", "input_text", "output_text")
# Clients use either name, and so do templates.
_REASONING_KEYS = ("reasoning", "reasoning_content")


def parse_messages(request: Mapping[str, Any]) -> list[Message]:
    if not (messages := objects("messages", request["messages"])):
        raise ValueError("messages is empty")
    return [*system_prompt(request), *map(parse_message, messages)]


def system_prompt(request: Mapping[str, Any]) -> list[Message]:
    """The message, if any, that Anthropic's API and some datasets keep beside the others."""
    text = _text("system", request.get("system"))
    return [{"role": "system", "content": text}] if text else []


def parse_message(given: Mapping[str, Any]) -> Message:
    message = {key: value for key, value in given.items() if value not in (None, [])}
    message["role"] = one_of("a message's role", given.get("role"), _ROLES)
    message["content"] = _text("content", given.get("content"))
    if reasoning := next(filter(None, map(given.get, _REASONING_KEYS)), None):
        message |= dict.fromkeys(_REASONING_KEYS, _text("reasoning", reasoning))
    if "tool_calls" in message:
        message["tool_calls"] = [_call(it) for it in objects("tool_calls", message["tool_calls"])]
    return message


def without_developer_role(messages: Sequence[Message]) -> Sequence[Message]:
    """For a template that lacks that role, vLLM joins all instructions in one system message."""
    if not any(it["role"] == "developer" for it in messages):
        return messages
    roles = ("system", "developer")
    texts = [it["content"] for it in messages if it["role"] in roles and it["content"]]
    others = [it for it in messages if it["role"] not in roles]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others]


def _text(name: str, content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = objects(name, content)
    for part in parts:
        if part.get("type") not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise ValueError(
                f"replay cannot count the tokens of a part of the type {show(part.get('type'))}. "
                'The option "record" has a server write a trace of any traffic'
            )
    return "\n".join(part["text"] for part in parts)


def _call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """The API has a call's arguments as JSON text, and templates take them parsed."""
    with suppress(KeyError, TypeError):
        arguments = parsed_if_json(call["function"]["arguments"])
        return {**call, "function": {**call["function"], "arguments": arguments}}
    return call
