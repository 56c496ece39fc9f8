"""Calls of Anthropic's Messages API, as the chats that vLLM's route makes of them."""

from collections.abc import Callable, Iterator
from typing import Any

from kvtide.replay._fields import objects, one_of, show
from kvtide.replay._messages import BILLING_HEADER, Message, function_tool, text_of, tool_call
from kvtide.replay._reader import Fields

_ROLES = ("user", "assistant", "system")
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_OWN_BLOCKS = ("tool_use", "tool_result", "redacted_thinking", *_TOOL_CHANGES)


def is_anthropic(fields: Fields) -> bool:
    """Whether a row's messages are of this API. A call with only text reads the same in both."""
    messages = _dicts(fields.get("messages"))
    if any("tool_calls" in message or message.get("role") == "tool" for message in messages):
        return False
    blocks = [block for message in messages for block in _dicts(message.get("content"))]
    return (
        ("system" in fields and all(message.get("role") in _ROLES for message in messages))
        or fields.get("type") == "message"
        or any("input_schema" in tool for tool in _dicts(fields.get("tools")))
        or any(block.get("type") in _OWN_BLOCKS or "thinking" in block for block in blocks)
    )


def as_chat(fields: Fields, takes_later_system: Callable[[], bool]) -> Fields:
    """The same call in the Chat Completions API, with its response if the row has one.

    `takes_later_system` says whether the chat template allows a system message after the first.
    """
    system = _instructions("system", fields.get("system"))
    messages: list[Message] = []
    for message in objects("messages", fields["messages"]):
        role = one_of("a message's role", message.get("role"), _ROLES)
        if role != "system":
            messages += _messages(role, message.get("content"))
        elif not takes_later_system():
            system += _instructions("content", message.get("content"))
        elif text := _instructions("content", message.get("content")):
            messages.append({"role": "system", "content": text})
    chat = {**fields, "system": system, "messages": messages, "tools": _tools(fields)}
    match fields:
        case {"thinking": {"type": "disabled" | "between_tools"}}:
            chat["reasoning_effort"] = "none"
        case {"output_config": {"effort": effort}}:
            chat["reasoning_effort"] = effort
    if isinstance(fields.get("content"), list):
        chat["choices"] = [
            {"message": reply} for reply in _messages("assistant", fields["content"])
        ]
    return chat


def _instructions(name: str, content: object) -> str:
    """A system prompt, without the block that Claude Code changes in each request."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = [text_of(name, [block]) for block in objects(name, content) if "text" in block]
    return "".join(text for text in texts if not text.startswith(BILLING_HEADER))


def _messages(role: str, content: object) -> Iterator[Message]:
    """A turn's results of tools, each as a message, and then the rest of the turn."""
    if isinstance(content, str):
        yield {"role": role, "content": content}
        return
    parts, calls, reasoning = [], [], ""
    for block in objects("content", content):
        match block.get("type"):
            case "tool_use":
                calls.append(tool_call(block.get("id"), block.get("name"), block.get("input")))
            case "tool_result":
                call_id, result = block.get("tool_use_id"), _result(block.get("content"))
                yield {"role": "tool", "tool_call_id": call_id, "content": result}
            case "thinking":
                reasoning += text_of("thinking", block.get("thinking"))
            case "redacted_thinking" | "tool_reference":
                pass
            case _ if block.get("text") != "":
                parts.append(block)
    if parts or role == "assistant":
        yield {"role": role, "content": parts, "tool_calls": calls, "reasoning": reasoning or None}


def _result(content: object) -> object:
    """A tool's result. The names of the tools that it refers to go before its text."""
    if not isinstance(content, list):
        return content
    blocks = objects("a tool's result", content)
    names = [
        {"type": "text", "text": block.get("tool_name") or block.get("name")}
        for block in blocks
        if block.get("type") == "tool_reference"
    ]
    return names + [block for block in blocks if block.get("type") != "tool_reference"]


def _tools(fields: Fields) -> list[Fields]:
    """The tools that are in effect once the messages have added and removed theirs."""
    declared = objects("tools", fields.get("tools") or [])
    tools, removed = {str(tool.get("name", tool)): tool for tool in declared}, set()
    for message in fields["messages"]:
        for block in _dicts(message.get("content")):
            match block:
                case {"type": "tool_addition", "tool": {"definition": {"name": str(name)} as tool}}:
                    tools[name] = dict(tool)
                    removed.discard(name)
                case {"type": "tool_addition", "tool": {"name": str(name)}} if name in tools:
                    tools[name] = tools[name] | {"defer_loading": None}
                    removed.discard(name)
                case {"type": "tool_removal", "tool": {"name": str(name)}}:
                    removed.add(name)
    return [_tool(tool) for name, tool in tools.items() if name not in removed]


def _tool(tool: Fields) -> Fields:
    if "input_schema" not in tool:
        return tool
    if not isinstance(schema := tool["input_schema"], dict):
        raise ValueError(f"input_schema must be an object, got {show(schema)}")
    return function_tool({**tool, "parameters": schema | {"type": schema.get("type", "object")}})


def _dicts(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
