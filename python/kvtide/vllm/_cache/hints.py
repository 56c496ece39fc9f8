"""What a client says of its prefix, through `kv_hints` or `vllm_xargs`.

Both come from outside, and the scheduler reads them. So a hint that is malformed is logged and
ignored, and the log never repeats what the client wrote.
"""

import math
import time
from collections.abc import Mapping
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


class ClientHint(NamedTuple):
    ttl_s: float | None = None
    releases: bool = False
    prefix_tokens: int | None = None

    def for_core(self, priority: int) -> Hint:
        """The hint as the core takes it, with its TTL counted from now."""
        deadline = None if self.ttl_s is None else time.monotonic_ns() + int(self.ttl_s * 1e9)
        return Hint(priority, deadline, self.releases, self.prefix_tokens)


class _MalformedError(Exception):
    pass


def priority_of(request: Request) -> int:
    return max(-_MAX_PRIORITY, min(request.priority, _MAX_PRIORITY))


def hint_of(request: Request) -> ClientHint | None:
    """A request's hint. Where both give a field, `kv_hints` wins, since it is the router's."""
    params = request.sampling_params
    xargs = params and params.extra_args
    if not xargs and request.kv_hints is None:
        return None
    try:
        fields = _from_xargs(xargs) | _from_envelope(request.kv_hints)
        return _checked(fields, request.num_tokens) if fields else None
    except _MalformedError as error:
        logger.warning_once("kvtide ignores a cache hint: %s.", str(error))
        return None


def _from_xargs(xargs: object) -> dict[str, object]:
    given = xargs.items() if isinstance(xargs, Mapping) else ()
    ours = (
        (key, it) for key, it in given if isinstance(key, str) and key.startswith(_XARGS_PREFIX)
    )
    return {key.removeprefix(_XARGS_PREFIX): value for key, value in ours}


def _from_envelope(envelope: KvHintsEnvelope | None) -> dict[str, object]:
    """The fields of kvtide's actions. The other actions are for other parts of vLLM."""
    fields: dict[str, object] = {}
    if envelope is None:
        return fields
    try:
        for action in (it for it in envelope.actions if it.action_type.startswith("kvtide.")):
            if (envelope.protocol_version, action.action_version.split(".")[0]) != ("0.1", "1"):
                raise _MalformedError("kv_hints needs protocol_version 0.1 and action_version 1")
            if action.action_type == "kvtide.retain":
                fields |= {"ttl_s": _DEFAULT_TTL_S, **action.payload}
            elif action.action_type == "kvtide.release":
                fields |= {**action.payload, "release": True}
            else:
                raise _MalformedError("the actions are kvtide.retain and kvtide.release")
    except (AttributeError, TypeError):
        # An engine in the caller's process gets the object unchecked.
        raise _MalformedError("kv_hints is not a well-formed KvHintsEnvelope") from None
    return fields


def _checked(fields: dict[str, object], num_tokens: int) -> ClientHint:
    if fields.keys() - {"ttl_s", "release", "prefix_tokens"}:
        raise _MalformedError("the fields are ttl_s, release and prefix_tokens")
    ttl_s = _amount(fields, "ttl_s", MAX_TTL_S)
    prefix_tokens = _amount(fields, "prefix_tokens", num_tokens)
    release = fields.get("release", False)
    if release not in (0, 1, "0", "1", "false", "true"):
        raise _MalformedError("release must be 0 or 1")
    return ClientHint(
        ttl_s or None,
        release in (1, "1", "true"),
        None if prefix_tokens is None else int(prefix_tokens),
    )


def _amount(fields: dict[str, object], key: str, most: int) -> float | None:
    if (given := fields.get(key)) is None:
        return None
    try:
        is_number = isinstance(given, int | float | str) and not isinstance(given, bool)
        amount = float(given) if is_number else math.nan  # type: ignore[arg-type]
    except (ValueError, OverflowError):
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise _MalformedError(f"{key} must be a number, and not negative")
    return min(amount, most)
