"""What clients say to vLLM's own CPU offloading, which the host tier obeys in its place.

| A request has | The tier |
|---|---|
| `max_offload_tokens` | Stores none of its blocks past that token |
| `cpu.retain`, `cpu.release` | Takes them for `kvtide.retain` and `kvtide.release` |
| `cpu.invalidate` with a `lease_id` | Releases it, and drops the host's copy of its blocks |
| `cpu.invalidate` with the scope `request` | Stores none of its blocks |

As in vLLM, an action that is malformed is ignored.
"""

import math
from collections.abc import Iterator
from typing import Any

import msgspec
from vllm.distributed.kv_transfer.kv_connector.utils import get_max_offload_tokens
from vllm.v1.kv_hints import KvHintAction
from vllm.v1.request import Request

from kvtide._native import HostTier

# Clients choose the names of leases, and each keeps a request's hashes in memory.
_MAX_LEASES = 1024
_MAX_LEASE_NAME = 256


class OffloadHints:
    def __init__(self, core: HostTier) -> None:
        self._core = core
        self.limits: dict[Request, int] = {}
        """How many tokens may be stored, for each request that has a limit."""
        self._leases: dict[str, list[Any]] = {}

    def on_new_request(self, request: Request) -> None:
        params = request.kv_transfer_params
        if isinstance(params, dict) and (limit := get_max_offload_tokens(params)) is not None:
            self.limits[request] = limit
        if request.kv_hints is not None:
            self._read_actions(request, request.kv_hints)

    def withhold(self, may_store: bool) -> None:
        """Applies the limits. Call it before the core chooses what to store."""
        for request, limit in list(self.limits.items()):
            if may_store or request.is_finished():
                self._core.withhold(request.block_hashes, min(limit, request.num_tokens), False)
            if request.is_finished():
                del self.limits[request]

    def _read_actions(self, request: Request, envelope: Any) -> None:
        translated: list[KvHintAction] = []
        for action in _cpu_actions(envelope):
            kind, payload = action.action_type, action.payload
            lease = payload.get("lease_id")
            if kind == "cpu.invalidate" and "scope" in payload:
                if payload["scope"] == "request" and lease is None:
                    self.limits[request] = 0
                continue
            if lease is None and kind != "cpu.invalidate":
                lease = request.session_id
            if not (isinstance(lease, str) and 0 < len(lease) <= _MAX_LEASE_NAME):
                continue
            if kind != "cpu.retain":
                hashes = self._leases.pop(lease, None)
                if hashes and kind == "cpu.invalidate":
                    self._core.withhold(hashes, 0, True)
                translated = [_as_kvtides(action, "kvtide.release", {"lease_id": lease})]
            elif (ttl_s := payload.get("ttl_s")) is None or _is_duration(ttl_s):
                self._keep_lease(lease, request)
                fields = {"lease_id": lease} | ({} if ttl_s is None else {"ttl_s": ttl_s})
                translated = [_as_kvtides(action, "kvtide.retain", fields)]
        if translated:
            # Of two actions, the later one decides, so the client's own for kvtide come last.
            actions = [*translated, *envelope.actions]
            request.kv_hints = msgspec.structs.replace(envelope, actions=actions)

    def _keep_lease(self, name: str, request: Request) -> None:
        self._leases.pop(name, None)
        # The list grows with the request's answer.
        self._leases[name] = request.block_hashes
        if len(self._leases) > _MAX_LEASES:
            del self._leases[next(iter(self._leases))]


def _cpu_actions(envelope: Any) -> Iterator[KvHintAction]:
    """An engine in its caller's process gets the envelope unchecked."""
    actions = getattr(envelope, "actions", None)
    if getattr(envelope, "protocol_version", None) != "0.1" or not isinstance(actions, list):
        return
    for action in actions:
        if (
            isinstance(action, KvHintAction)
            and action.action_type in ("cpu.retain", "cpu.release", "cpu.invalidate")
            and str(action.action_version).split(".")[0] == "1"
            and isinstance(action.payload, dict)
        ):
            yield action


def _is_duration(given: object) -> bool:
    return isinstance(given, int | float) and not isinstance(given, bool) and 0 < given < math.inf


def _as_kvtides(action: KvHintAction, kind: str, payload: dict[str, Any]) -> KvHintAction:
    return msgspec.structs.replace(action, action_type=kind, payload=payload)
