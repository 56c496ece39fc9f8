"""A row's fields, taken out of whatever a gateway or a log store has wrapped them in."""

import re
from functools import lru_cache
from itertools import islice
from typing import Any

from kvtide.replay._fields import parsed_if_json

# Each of these may hold those after it.
_WRAPPERS = (
    # Log stores: Elasticsearch, Google Cloud, Docker and CloudWatch
    *("_source", "json_payload", "log", "message"),
    # Dynamo, AIPerf and LiteLLM
    *("event", "payload", "standard_logging_object"),
    *("request", "request_body", "proxy_server_request", "body", "model_parameters", "extra_body"),
    *("replay", "response", "response_body", "body", "usage"),
)
_RESPONSES = ("response", "response_body")
# Only a mark of the end follows the event of a stream that sums it up.
_LAST_EVENTS = 2
_NEW_WORD = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[ -]")


def unwrapped(row: dict[str, Any]) -> dict[str, Any]:
    """The fields of a row, its request and its response, with keys in snake case.

    Where two have the same key, the outer one holds. A response's id is under `response_id`.
    """
    fields = _tidied(row)
    for key in _WRAPPERS:
        if key not in fields:
            continue
        inner = parsed_if_json(given := fields.pop(key))
        if key in _RESPONSES and isinstance(given, str) and not _is_response(inner):
            is_stream = given.lstrip().startswith(("data:", "event:"))
            inner = _of_stream(given) if is_stream else {"choices": [{"text": given}]}
        if isinstance(inner, dict):
            own_id = {"response_id": inner.get("id")} if key in _RESPONSES else {}
            fields = _tidied(inner | own_id) | fields
    # Tracing tools keep a call's arguments under `input`, at times as JSON text.
    given = parsed_if_json(fields.get("input"))
    if isinstance(given, dict) and "messages" in given:
        del fields["input"]
        return _tidied(given) | fields
    if isinstance(given, list) and given and isinstance(given[0], dict) and "role" in given[0]:
        fields["input"] = given
    return fields


def _is_response(value: object) -> bool:
    """Whether this is an API's response, and not an answer that happens to be JSON."""
    keys = ("choices", "output", "content", "usage", "body", "error", "data")
    return isinstance(value, dict) and (not value or any(key in value for key in keys))


def _of_stream(text: str) -> dict[str, Any]:
    """What a streamed response has in one piece: its usage, or in the Responses API all of it."""
    lines = (line for line in reversed(text.split("\n")) if line.startswith("data:"))
    for line in islice(lines, _LAST_EVENTS):
        match parsed_if_json(line.removeprefix("data:")):
            case {"response": dict(response)}:
                return response
            case {"usage": dict(usage)}:
                return {"usage": usage}
    return {}


def _tidied(given: dict[str, Any]) -> dict[str, Any]:
    fields = {_snake_case(key): value for key, value in given.items() if value is not None}
    # A database has these as text, and LiteLLM's has `{}` for those that it does not keep.
    for key in ("messages", "tools"):
        if key in fields:
            fields[key] = parsed_if_json(fields[key])
            if fields[key] == {}:
                del fields[key]
    return fields


@lru_cache(maxsize=1024)
def _snake_case(key: str) -> str:
    return _NEW_WORD.sub("_", key.strip()).lower()
