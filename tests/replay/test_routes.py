"""Calls of the Messages and Responses APIs become the chats that vLLM's own routes make of them."""

import pytest
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.utils import (
    build_response_output_items,
    construct_input_messages,
    construct_tool_dicts,
)

from kvtide.replay import _anthropic, _responses
from kvtide.replay._messages import parse_message, parse_messages, parse_tools

SCHEMA = {"properties": {"command": {"type": "string"}}}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def use(name):
    return {"type": "tool_use", "id": name, "name": "bash", "input": {"command": f"cat {name}"}}


def result(name, content):
    return {"type": "tool_result", "tool_use_id": name, "content": content}


def as_templates_see(messages):
    """vLLM's models keep a list as an iterator."""
    return [
        parse_message(message | {"tool_calls": list(message.get("tool_calls") or ())})
        for message in messages
    ]


@pytest.mark.parametrize("takes_later_system", [True, False])
def test_messages(takes_later_system):
    thinking = [
        {"type": "thinking", "thinking": "Hmm."},
        {"type": "redacted_thinking", "data": "a"},
    ]
    call = {
        "model": "m",
        "max_tokens": 9,
        "system": [text("x-anthropic-billing-header: cch=1"), text("Be brief."), text("Be kind.")],
        "tools": [{"input_schema": dict(SCHEMA), "name": "bash", "cache_control": {}}],
        "output_config": {"effort": "high"},
        "messages": [
            {"role": "user", "content": [text("Read a."), text(""), text("And b.")]},
            {"role": "assistant", "content": [*thinking, text("I will."), use("a"), use("b")]},
            {
                "role": "user",
                "content": [text("Well?"), result("a", "1"), result("b", [text("2"), text("3")])],
            },
            {"role": "system", "content": [text("A reminder.")]},
            {"role": "assistant", "content": [use("c")]},
            {"role": "user", "content": [result("c", None)]},
        ],
    }
    assert _anthropic.is_anthropic(call)
    ours = _anthropic.as_chat(call, lambda: takes_later_system)
    messages, tools = parse_messages(ours), parse_tools(ours["tools"])
    theirs = AnthropicServingMessages.to_chat_completion_request(
        AnthropicMessagesRequest(**call), merge_inline_system=not takes_later_system
    )
    assert messages == as_templates_see(theirs.messages)
    assert str(tools) == str([tool.model_dump() for tool in theirs.tools])
    assert ours["reasoning_effort"] == theirs.reasoning_effort


def test_responses():
    function = {"type": "function", "parameters": SCHEMA, "name": "bash", "strict": False}
    reasoning = {"type": "reasoning", "id": "r", "summary": []}
    call = {
        "model": "m",
        "instructions": "Be brief.",
        "tools": [
            function,
            {"type": "namespace", "name": "os", "description": "The system", "tools": [function]},
            {"type": "web_search"},
        ],
        "input": [
            {"role": "system", "content": "For this turn only."},
            {"role": "user", "content": [text("Read a.", "input_text"), text("Now", "input_text")]},
            reasoning | {"content": [text("Hmm.", "reasoning_text")]},
            {"role": "assistant", "content": "I will."},
            {"type": "function_call", "call_id": "a", "name": "bash", "arguments": '{"n": 1}'},
            {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+ a line"},
            {"type": "function_call_output", "call_id": "a", "output": "1"},
            {"type": "custom_tool_call_output", "call_id": "b", "output": "Done"},
        ],
    }
    output = build_response_output_items("So.", "It is 1.", None)
    ours = _responses.as_chat(call | {"output": [item.model_dump() for item in output]}, [])
    request = ResponsesRequest(**call)
    theirs = construct_input_messages(request_instructions="Be brief.", request_input=request.input)
    assert parse_messages(ours) == as_templates_see(theirs)
    assert str(parse_tools(ours["tools"])) == str(construct_tool_dicts(request.tools, "auto"))

    ours = _responses.as_chat({"input": "Thanks."}, _responses.history_after(ours))
    theirs = construct_input_messages(
        request_input="Thanks.", prev_msg=theirs, prev_response_output=output
    )
    assert parse_messages(ours) == as_templates_see(theirs)
