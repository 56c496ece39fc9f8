"""A request's messages, in the form in which vLLM gives them to a chat template."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from kvtide.replay._fields import objects, one_of, parsed_if_json, show
from kvtide.replay._left_out import UnusableError

Message = dict[str, Any]

# Claude Code starts its system prompt with this line, which differs in each request. vLLM drops it.
BILLING_HEADER = "x-anthropic-billing-header"

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
# Besides its role, content and reasoning, vLLM shows a template only these keys of a message.
_KEPT_KEYS = ("tool_calls", "tool_call_id", "name", "task", "tools")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")
_MEDIA_PARTS = re.compile("image|audio|video|file|document")
# Clients use either name, and so do templates.
_REASONING_KEYS = ("reasoning", "reasoning_content")
_LITELLM_CUT = re.compile(r"\.\.\. \(litellm_truncated skipped \d+ chars")


def parse_messages(request: Mapping[str, Any]) -> list[Message]:
    if not (messages := objects("messages", request["messages"])):
        raise ValueError("messages is empty")
    parsed = [*system_prompt(request), *map(parse_message, messages)]
    for message in parsed:
        _require_whole(message["content"])
    return parsed


def system_prompt(request: Mapping[str, Any]) -> list[Message]:
    """The message, if any, that some APIs and datasets keep beside the others."""
    message = parse_message({"role": "system", "content": request.get("system")})
    return [message] if message["content"] else []


def parse_message(given: Mapping[str, Any]) -> Message:
    message = {key: given[key] for key in _KEPT_KEYS if given.get(key) not in (None, [])}
    message["role"] = one_of("a message's role", given.get("role"), _ROLES)
    message["content"] = text_of("content", given.get("content"))
    if message["role"] == "system" and message["content"].startswith(BILLING_HEADER):
        message["content"] = message["content"].partition("\n")[2]
    if reasoning := next(filter(None, map(given.get, _REASONING_KEYS)), None):
        message |= dict.fromkeys(_REASONING_KEYS, text_of("reasoning", reasoning))
    if "tool_calls" in message:
        message["tool_calls"] = list(map(_call, objects("tool_calls", message["tool_calls"])))
    return message


def parse_tools(tools: object) -> list[Mapping[str, Any]]:
    return [
        function_tool(tool["function"]) if isinstance(tool.get("function"), dict) else tool
        for tool in objects("tools", tools)
    ]


def function_tool(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """A tool with the keys that vLLM keeps, in its order, since templates print them as JSON."""
    kept = {key: function.get(key) for key in ("name", "description", "parameters")}
    flags = [key for key in ("strict", "defer_loading") if function.get(key) is not None]
    return {"type": "function", "function": kept | {key: function[key] for key in flags}}


def tool_call(call_id: object, name: object, arguments: object) -> Mapping[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def without_developer_role(messages: Sequence[Message]) -> Sequence[Message]:
    """For a template that lacks that role, vLLM joins all instructions in one system message."""
    if not any(it["role"] == "developer" for it in messages):
        return messages
    roles = ("system", "developer")
    texts = [it["content"] for it in messages if it["role"] in roles and it["content"]]
    others = [it for it in messages if it["role"] not in roles]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others]


def text_of(name: str, content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(map(_text_of_part, objects(name, content)))


def _text_of_part(part: Mapping[str, Any]) -> str:
    kind = part.get("type")
    if kind in _TEXT_PARTS and isinstance(text := part.get("text", part.get(kind)), str):
        return text
    detail = f"replay cannot count the tokens of a part of the type {show(kind)}"
    if _MEDIA_PARTS.search(str(kind)):
        advice = 'The option "record" has a server write a trace of any traffic'
        raise UnusableError("images or other media", f"{detail}. {advice}")
    raise ValueError(detail)


def _require_whole(text: str) -> None:
    """Raises for what LiteLLM logs in place of a text, which would give any hit rate at all."""
    if text == "redacted-by-litellm":
        raise UnusableError("redacted", "the gateway has not logged the messages")
    if "litellm_truncated" in text and _LITELLM_CUT.search(text):
        detail = "the gateway has cut a message. Raise LiteLLM's MAX_STRING_LENGTH_PROMPT_IN_DB"
        raise UnusableError("shortened", detail)


def _call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """The API has a call's arguments as JSON text, and templates take them as an object."""
    if not isinstance(function := call.get("function"), dict):
        return call
    arguments = parsed_if_json(function.get("arguments"))
    arguments = arguments if isinstance(arguments, dict) else {}
    return {**call, "function": function | {"arguments": arguments}}
