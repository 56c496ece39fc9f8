"""Calls of OpenAI's Responses API, as the chats that vLLM's route makes of them."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from kvtide.replay._fields import name_of, objects, show
from kvtide.replay._messages import Message, function_tool, text_of, tool_call
from kvtide.replay._reader import Fields

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
# vLLM shows the model a tool that takes free text as a function of one string.
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "What to give to this tool."}},
    "required": ["input"],
    "additionalProperties": False,
}


def has_items(messages: object) -> bool:
    """Whether these are this API's items, which LiteLLM logs as `messages`."""
    return isinstance(messages, list) and any(
        isinstance(item, dict) and "type" in item and "role" not in item for item in messages
    )


def names_of(fields: Fields) -> set[str]:
    """What a later call may give as its `previous_response_id`, to continue this one."""
    return {name_of(fields[key]) for key in ("response_id", "id", "request_id") if key in fields}


def as_chat(fields: Fields, history: Sequence[Message]) -> Fields:
    """The same call in the Chat Completions API, with its response if the row has one."""
    given = fields["input"]
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    messages = [*history, *_messages(objects("input", items))]
    tools = objects("tools", fields.get("tools") or [])
    chat = {**fields, "system": fields.get("instructions"), "messages": messages}
    chat["tools"] = [function_tool(function) for function in _functions(tools)]
    if isinstance(reasoning := fields.get("reasoning"), dict):
        chat["reasoning_effort"] = reasoning.get("effort")
    if items and items[-1].get("type", "message") in ("message", "reasoning"):
        chat["continue_final_message"] = items[-1].get("status") in ("in_progress", "incomplete")
    if replies := _messages(_output(fields)):
        chat["choices"] = [{"message": replies[0]}]
    return chat


def history_after(chat: Fields) -> list[Message]:
    """What vLLM puts before the input of a call that continues this one.

    It leaves out system messages, and of the response all but its texts.
    """
    answers = [
        {"role": "assistant", "content": _first_text([part])}
        for item in _output(chat)
        if item.get("type") == "message"
        for part in objects("content", item.get("content"))
    ]
    return [message for message in chat["messages"] if message["role"] != "system"] + answers


def _output(fields: Fields) -> list[dict[str, Any]]:
    """The items of a response, without those of the tools that a server ran by itself."""
    items = objects("output", output) if isinstance(output := fields.get("output"), list) else []
    return [item for item in items if item.get("type") in ("message", "reasoning", *_CALLS)]


def _messages(items: Sequence[Fields]) -> list[Message]:
    """An assistant's reasoning, text and calls are an item each, and together one message."""
    messages: list[Message] = []

    def answer(without: str | None = None) -> Message:
        if not messages or messages[-1]["role"] != "assistant" or without in messages[-1]:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        kind = item.get("type")
        if kind in _CALLS:
            answer().setdefault("tool_calls", []).append(_call(item))
        elif kind == "reasoning":
            text = _first_text(item.get("content") or item.get("summary"))
            answer(without="reasoning")["reasoning"] = text
        elif kind in (*_RESULTS, "tool_search_output"):
            result = item.get("output") if kind in _RESULTS else _found_tools(item)
            messages.append(
                {"role": "tool", "tool_call_id": item.get("call_id"), "content": result}
            )
        elif "role" not in item:
            raise ValueError(f"vLLM takes no input item of the type {show(kind)}")
        elif item.get("tool_calls"):
            # Some datasets have the messages of a chat under `input`.
            messages.append({**item, "tool_calls": [*objects("tool_calls", item["tool_calls"])]})
        elif item["role"] == "assistant":
            answer(without="content")["content"] = _first_text(item.get("content"))
        else:
            messages.append({key: item[key] for key in item if key not in ("type", "tool_calls")})
    return messages


def _first_text(content: object) -> str:
    """vLLM reads only the first part of what an assistant wrote."""
    if isinstance(content, list):
        content = objects("content", content)[0].get("text") if content else None
    return text_of("content", content)


def _call(item: Fields) -> Fields:
    name = "tool_search" if item["type"] == "tool_search_call" else item.get("name")
    is_free_text = item["type"] == "custom_tool_call"
    arguments = {"input": item.get("input") or ""} if is_free_text else item.get("arguments")
    return tool_call(item.get("call_id"), _within(item.get("namespace"), name), arguments)


def _functions(tools: Sequence[Fields], namespace: object = None) -> Iterator[Fields]:
    """The functions that the model is shown. A tool that runs on the server is not one."""
    for tool in tools:
        named = {**tool, "name": _within(namespace, tool.get("name"))}
        match tool:
            case {"function": dict(function)}:
                yield function
            case {"type": "function"}:
                yield named
            case {"type": "custom", "format": {"definition": grammar}}:
                description = f"{tool.get('description') or ''}\n\n{grammar}"
                yield named | {"description": description, "parameters": _FREE_TEXT}
            case {"type": "custom"}:
                yield named | {"parameters": _FREE_TEXT}
            case {"type": "tool_search", "execution": "client"}:
                yield named | {"name": "tool_search"}
            case {"type": "namespace", "name": name} if namespace is None:
                yield from _functions(objects("tools", tool.get("tools")), name or "")


def _found_tools(item: Fields) -> str:
    functions = _functions(objects("tools", item.get("tools") or []))
    keys = ("name", "parameters", "type", "description")
    shown = ({key: function[key] for key in keys if function.get(key)} for function in functions)
    return "\n".join(json.dumps(function, ensure_ascii=False) for function in shown)


def _within(namespace: object, name: object) -> object:
    return f"{namespace}__{name}" if namespace else name
