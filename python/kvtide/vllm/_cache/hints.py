"""What a client says of its prefix, through `kv_hints` or `vllm_xargs`.

Both come from outside, and the scheduler reads them. So a hint that is malformed is logged and
ignored. Of what the client wrote, the log repeats only a key, escaped and cut short.
"""

import difflib
import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from vllm.logger import init_logger
from vllm.v1.kv_hints import KvHintsEnvelope
from vllm.v1.request import Request

from kvtide._core.messages import Hint

logger = init_logger("vllm.kvtide")

MAX_TTL_S = 3600
_DEFAULT_TTL_S = 300
_MAX_PRIORITY = (1 << 15) - 1
_XARGS_PREFIX = "kvtide_"
# A key with a wrong case or separator, or a slip in the name, is still meant for kvtide.
_LOOKS_OURS = re.compile(r"kv[-_. ]?tid", re.IGNORECASE)
_FIELDS = ("ttl_s", "release", "prefix_tokens")
_PAYLOAD_KEYS = (*_FIELDS, "lease_id")
_ACTIONS = ("kvtide.retain", "kvtide.release")
_MAX_SHOWN_CHARACTERS = 40
# A client can make up any number of wrong keys, and must not fill the log with them.
_MAX_WARNINGS = 64

_warnings: set[str] = set()


class ClientHint(NamedTuple):
    ttl_s: float | None = None
    releases: bool = False
    prefix_tokens: int | None = None
    session: str | None = None
    """Whose pin it makes or ends, if the client says so."""

    def for_core(self, priority: int, now: float) -> Hint:
        """The hint as the core takes it, with its TTL counted from now."""
        deadline = None if self.ttl_s is None else int((now + self.ttl_s) * 1e9)
        session = None if self.session is None else hash(self.session)
        return Hint(priority, deadline, self.releases, self.prefix_tokens, session)


class Rejected(NamedTuple):
    """A hint that is malformed, and so ignored."""

    reason: str


class _MalformedError(Exception):
    pass


def priority_of(request: Request) -> int:
    return max(-_MAX_PRIORITY, min(request.priority, _MAX_PRIORITY))


def hint_of(request: Request) -> ClientHint | None:
    """A request's hint, if it has one that is well formed."""
    return hint if isinstance(hint := read_hint(request), ClientHint) else None


def read_hint(request: Request) -> ClientHint | Rejected | None:
    """A request's hint. Where both give a field, `kv_hints` wins, since it is the router's."""
    params = request.sampling_params
    xargs = params and params.extra_args
    if not xargs and request.kv_hints is None:
        return None
    try:
        fields = _from_xargs(xargs) | _from_envelope(request.kv_hints)
        return _checked(fields, request) if fields else None
    except _MalformedError as error:
        _warn_once(f"kvtide ignores a cache hint: {error}.")
        return Rejected(str(error))


def _warn_once(message: str) -> None:
    if message not in _warnings and len(_warnings) < _MAX_WARNINGS:
        _warnings.add(message)
        is_last = len(_warnings) == _MAX_WARNINGS
        logger.warning("%s%s", message, " No more hints will be logged." if is_last else "")


def _require_known(what: str, given: Iterable[object], known: tuple[str, ...]) -> None:
    for name in given:
        if name not in known:
            shown = str(name)[:_MAX_SHOWN_CHARACTERS]
            close = difflib.get_close_matches(shown.lower(), known, n=1, cutoff=0.7)
            guess = f" (did you mean {close[0]}?)" if close else ""
            raise _MalformedError(f"{what} {shown!a}{guess}. Choose from: {', '.join(known)}")


def _from_xargs(xargs: object) -> dict[str, object]:
    given = xargs.items() if isinstance(xargs, Mapping) else ()
    ours = {key: it for key, it in given if _LOOKS_OURS.match(str(key))}
    _require_known("vllm_xargs has the key", ours, tuple(_XARGS_PREFIX + it for it in _FIELDS))
    return {key.removeprefix(_XARGS_PREFIX): value for key, value in ours.items()}


def _from_envelope(envelope: KvHintsEnvelope | None) -> dict[str, object]:
    """The fields of kvtide's actions. The other actions are for other parts of vLLM."""
    fields: dict[str, object] = {}
    if envelope is None:
        return fields
    try:
        for action in (it for it in envelope.actions if it.action_type.startswith("kvtide.")):
            if (envelope.protocol_version, action.action_version.split(".")[0]) != ("0.1", "1"):
                raise _MalformedError("kv_hints needs protocol_version 0.1 and action_version 1")
            _require_known("kv_hints has the action", [action.action_type], _ACTIONS)
            _require_known(
                "a payload in kv_hints has the key", action.payload.keys(), _PAYLOAD_KEYS
            )
            if action.action_type == "kvtide.retain":
                fields |= {"ttl_s": _DEFAULT_TTL_S, **action.payload}
            else:
                fields |= {**action.payload, "release": True}
    except (AttributeError, TypeError):
        # An engine in the caller's process gets the object unchecked.
        raise _MalformedError("kv_hints is not a well-formed KvHintsEnvelope") from None
    return fields


def _checked(fields: dict[str, object], request: Request) -> ClientHint:
    ttl_s, prefix_tokens = _amount(fields, "ttl_s"), _amount(fields, "prefix_tokens")
    release = fields.get("release", False)
    if release not in (0, 1, "0", "1", "false", "true"):
        raise _MalformedError("release must be 0 or 1")
    session = fields.get("lease_id", request.session_id)
    if not isinstance(session, str | None):
        raise _MalformedError("lease_id must be text")
    if ttl_s is not None and ttl_s > MAX_TTL_S:
        _warn_once(f"kvtide cuts a cache hint's ttl_s to the limit of {MAX_TTL_S} seconds.")
    return ClientHint(
        min(ttl_s, MAX_TTL_S) if ttl_s else None,
        release in (1, "1", "true"),
        None if prefix_tokens is None else int(min(prefix_tokens, request.num_tokens)),
        session,
    )


def _amount(fields: dict[str, object], key: str) -> float | None:
    if (given := fields.get(key)) is None:
        return None
    try:
        is_number = isinstance(given, int | float | str) and not isinstance(given, bool)
        amount = float(given) if is_number else math.nan  # type: ignore[arg-type]
    except (ValueError, OverflowError):
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise _MalformedError(f"{key} must be a number, and not negative")
    return amount
