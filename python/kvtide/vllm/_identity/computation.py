"""The identity of what an engine computes now, with the model alone or with an adapter.

A change of weights makes it unknown at once. It is found again just before the next step, since an
update comes in many calls, and a trainer in the engine's process writes after its last call.

The data-parallel ranks of a mixture of experts each have a share of the experts, and a block
depends on them all. They exchange their parts as they start. Later they cannot count on meeting,
so a change leaves their identity unknown.

A user's code in the workers can change what no checksum sees, as a forward hook does. So each call
of such code puts a new random salt into the identity, which no other engine and no restart has.
"""

import hashlib
import os
import secrets
from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger

from kvtide.vllm._cache.adapters import Adapters
from kvtide.vllm._identity import settings
from kvtide.vllm._identity.worker import Part, digest_of, own_part, parts_of_all_ranks
from kvtide.vllm._weights.changes import Changes

logger = init_logger("vllm.kvtide")


class Identity:
    """Hooks on a scheduler."""

    def __init__(self, scheduler: Any, executor: Any, changes: Changes) -> None:
        self._scheduler, self._executor, self._changes = scheduler, executor, changes
        self._adapters: Adapters = scheduler.kv_cache_manager.adapters
        config = scheduler.vllm_config
        self._settings = settings.of_engine(config)
        self._shares_experts = config.parallel_config.data_parallel_size > 1
        self._digest: bytes | None = None
        self._salt = ""
        self.is_identifiable = True
        """Whether the weights could be identified when last tried, even if they have changed."""
        self._is_check_due = False
        self._own: list[Part] | None = self._ask_workers()
        """The workers' latest answers, or None after a change."""
        self._adopt(self._parts_at_start(self._own))
        algorithm = config.cache_config.prefix_caching_hash_algo
        self.why_private: str | None = None
        """The cause and the remedy, if no other engine or restart will hit this one's blocks."""
        if algorithm.startswith("xxhash") and "PYTHONHASHSEED" not in os.environ:
            self.why_private = (
                f"vLLM seeds {algorithm} anew at each start. Use sha256, or give every engine one "
                "PYTHONHASHSEED"
            )

    def of(self, adapter: int | None) -> bytes | None:
        """32 bytes, for the core's number of an adapter or for none. None means unknown."""
        if adapter is None or self._digest is None:
            return self._digest
        content = self._adapters.digest_of(adapter)
        return None if content is None else hashlib.sha256(self._digest + content).digest()

    def on_change(self) -> None:
        self._digest, self._own, self._is_check_due = None, None, True
        # The call may have written to the adapters too, which would then differ from their files.
        if self._adapters.forget_contents():
            logger.info("kvtide keeps each adapter off its disk tier until that is loaded again")

    def on_users_code(self) -> None:
        self._salt = secrets.token_hex()
        self.why_private = (
            "a call has run code in the workers that is not vLLM's. Restart the engine to share "
            "its blocks again"
        )
        logger.warning_once("kvtide runs without disk_sharing: %s.", self.why_private)

    def reset_prefix_cache(self, stock: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        """A reset or a pause is all that an engine sees of code that writes to its tensors."""
        self._is_check_due = True
        return stock(*args, **kwargs)

    set_pause_state = reset_prefix_cache

    def schedule(self, stock: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        # A paused scheduler counts only the requests that it would run.
        is_due = self._is_check_due and self._scheduler.get_num_unfinished_requests()
        if is_due and not self._executor.is_sleeping:
            self._check()
        return stock(*args, **kwargs)

    def _check(self) -> None:
        own = self._ask_workers()
        if self._own is not None and own != self._own:
            self._changes.apply("a write to the weights that no call announced")
        if self._own is None:
            reason = "the data-parallel ranks' experts have changed since the start"
            self._adopt([Part(None, reason)] if self._shares_experts else own)
        self._own, self._is_check_due = own, False

    def _ask_workers(self) -> list[Part]:
        return list(self._executor.collective_rpc(own_part))

    def _parts_at_start(self, own: list[Part]) -> list[Part]:
        if not self._shares_experts:
            return own
        if self._scheduler.vllm_config.parallel_config.enable_elastic_ep:
            return [Part(None, "elastic expert parallelism moves them between the ranks")]
        logger.info("kvtide waits for the other data-parallel ranks to name their experts")
        return list(self._executor.collective_rpc(parts_of_all_ranks, args=(own,))[0])

    def _adopt(self, parts: list[Part]) -> None:
        reasons = [part.why_unknown for part in parts if part.digest is None]
        self.is_identifiable = not reasons
        if reasons:
            logger.warning(
                "kvtide serves without its disk tier, since it cannot identify the weights: %s",
                reasons[0],
            )
            return
        self._digest = digest_of([self._settings, self._salt, [part.digest for part in parts]])
        logger.info("kvtide's blocks on disk have the identity %s", self._digest.hex()[:16])
