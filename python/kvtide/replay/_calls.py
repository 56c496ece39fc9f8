"""Whether a row of a gateway's log is a call for which an engine generated text."""

import re

from kvtide.replay._fields import first_key, show
from kvtide.replay._left_out import NeverRanError, UnusableError
from kvtide.replay._reader import Fields

NO_GENERATION = "no text generation"

_ROUTE_KEYS = ("call_type", "url", "endpoint", "path", "route", "uri", "request_uri")
# These match a route, and also LiteLLM's name for its call.
_OTHER_ROUTE = re.compile(
    r"(embed(dings?|_content)?|rerank|moderations?|/classify|/score|/pooling|speech|"
    r"transcriptions?|/translations|images?[/_](generation|edit)s?)/?(\?|$)",
    re.IGNORECASE,
)
_COUNTING_ROUTE = re.compile(r"(count_tokens|/input_tokens|tokenize)/?(\?|$)", re.IGNORECASE)
_OTHER_ARGUMENTS = ("encoding_format", "dimensions", "voice")
_FAILED = ("failure", "failed", "error")


def route_of(fields: Fields) -> list[str]:
    """What the row says of the route that was called."""
    return [route for key in _ROUTE_KEYS if isinstance(route := fields.get(key), str)]


def require_generation(fields: Fields) -> None:
    for key in ("status_code", "status"):
        status = str(fields.get(key)).strip().lower()
        if status in _FAILED or re.fullmatch(r"[45]\d\d", status):
            raise NeverRanError("failed", f"the {key} is {show(fields[key])}")
    if isinstance(fields.get("error"), dict) and fields["error"]:
        raise NeverRanError("failed", "the response is an error")
    # Only LiteLLM's `cache_hit` is known to be of whole responses, and not of prefixes.
    if "call_type" in fields and fields.get("cache_hit") in (True, "True"):
        raise NeverRanError("answered by the gateway", "cache_hit is true")
    for route in route_of(fields):
        if _COUNTING_ROUTE.search(route):
            raise NeverRanError("only counts tokens", f"the call is {show(route)}")
        if _OTHER_ROUTE.search(route):
            raise UnusableError(NO_GENERATION, f"the call is {show(route)}")
    if "messages" not in fields and (argument := first_key(fields, *_OTHER_ARGUMENTS)):
        raise UnusableError(NO_GENERATION, f"the request has {argument}, as no call for text does")
    if fields.get("object") == "list" and "data" in fields:
        raise UnusableError(NO_GENERATION, "the response is a list of data")
