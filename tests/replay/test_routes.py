"""Calls of the Messages and Responses APIs become the chats that vLLM's own routes make of them."""

from copy import deepcopy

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
from support.agent_calls import ANTHROPIC_CALL, RESPONSES_CALL


def as_templates_see(messages):
    """vLLM's models keep a list as an iterator."""
    return [
        parse_message(message | {"tool_calls": list(message.get("tool_calls") or ())})
        for message in messages
    ]


@pytest.mark.parametrize("takes_later_system", [True, False])
def test_messages(takes_later_system):
    call = deepcopy(ANTHROPIC_CALL)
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
    call = deepcopy(RESPONSES_CALL)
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
