"""An agent's calls of the Messages and Responses APIs, with each usual kind of part."""

SCHEMA = {"properties": {"command": {"type": "string"}}}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def use(name):
    return {"type": "tool_use", "id": name, "name": "bash", "input": {"command": f"cat {name}"}}


def result(name, content):
    return {"type": "tool_result", "tool_use_id": name, "content": content}


_THINKING = [
    {"type": "thinking", "thinking": "Hmm."},
    {"type": "redacted_thinking", "data": "a"},
]
ANTHROPIC_CALL = {
    "model": "m",
    "max_tokens": 9,
    "system": [text("x-anthropic-billing-header: cch=1"), text("Be brief."), text("Be kind.")],
    "tools": [{"input_schema": dict(SCHEMA), "name": "bash", "cache_control": {}}],
    "output_config": {"effort": "high"},
    "messages": [
        {"role": "user", "content": [text("Read a."), text(""), text("And b.")]},
        {"role": "assistant", "content": [*_THINKING, text("I will."), use("a"), use("b")]},
        {
            "role": "user",
            "content": [text("Well?"), result("a", "1"), result("b", [text("2"), text("3")])],
        },
        {"role": "system", "content": [text("A reminder.")]},
        {"role": "assistant", "content": [use("c")]},
        {"role": "user", "content": [result("c", None)]},
    ],
}

_FUNCTION = {"type": "function", "parameters": SCHEMA, "name": "bash", "strict": False}
_REASONING = {"type": "reasoning", "id": "r", "summary": []}
RESPONSES_CALL = {
    "model": "m",
    "instructions": "Be brief.",
    "tools": [
        _FUNCTION,
        {"type": "namespace", "name": "os", "description": "The system", "tools": [_FUNCTION]},
        {"type": "web_search"},
    ],
    "input": [
        {"role": "system", "content": "For this turn only."},
        {"role": "user", "content": [text("Read a.", "input_text"), text("Now", "input_text")]},
        _REASONING | {"content": [text("Hmm.", "reasoning_text")]},
        {"role": "assistant", "content": "I will."},
        {"type": "function_call", "call_id": "a", "name": "bash", "arguments": '{"n": 1}'},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+ a line"},
        {"type": "function_call_output", "call_id": "a", "output": "1"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Done"},
    ],
}
