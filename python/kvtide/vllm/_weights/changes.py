"""What a change of weights does to a scheduler, its cache and its connectors."""

from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from kvtide.vllm._cache.adapters import Adapter
from kvtide.vllm._cache.manager import CacheManager
from kvtide.vllm._connectors import only_hands_over
from kvtide.vllm._weights.connectors import (
    ConnectorReset,
    ConnectorWithoutReset,
    offers_reset,
    users_connectors_in,
)
from kvtide.vllm._weights.loads import OutputWithReport, Report

logger = init_logger("vllm.kvtide")


class Changes:
    def __init__(self, scheduler: Any, reset_encoder_cache: Callable[[], None]) -> None:
        self._scheduler, self._reset_encoder_cache = scheduler, reset_encoder_cache
        self._manager: CacheManager = scheduler.kv_cache_manager
        connectors = list(users_connectors_in(scheduler.connector))
        self.resets = [
            ConnectorReset(connector, self._manager)
            for connector in filter(offers_reset, connectors)
        ]
        self.without_reset = [
            ConnectorWithoutReset(connector, self._manager)
            for connector in connectors
            if not (offers_reset(connector) or only_hands_over(connector))
        ]
        self.keeps_cache = False
        """Whether the engine is in a pause whose caller has asked to keep the cache."""
        self._latest_change: object = None
        self._num_loads = 0

    def on_users_code(self) -> None:
        """A user's code in the workers may change the model without changing any weight."""
        if self._manager.identity is not None:
            self._manager.identity.on_users_code()

    def apply(self, cause: str, adapter: Adapter | None = None) -> None:
        """Acts on a change of an adapter, or of the model's own weights. No step is half built."""
        manager, scheduler = self._manager, self._scheduler
        if adapter is None and manager.identity is not None:
            manager.identity.on_change()
        # Even if blocks are kept: a new prefix from old embeddings would pass for a right one. And
        # even if no request has started since the last change, since a running one can encode.
        self._drop_embeddings(adapter)
        # An update comes in many calls, and a connector's reset can be slow. Between two calls,
        # only a request that starts or a read from the disk can bring new blocks.
        num_sources = manager.num_admitted + manager.num_disk_reads
        if (change := (adapter, self.keeps_cache, num_sources)) == self._latest_change:
            return
        self._latest_change = change
        number = None if adapter is None else manager.adapters.number(adapter)
        whose = "the model's" if adapter is None else f"the adapter {adapter.name!r}'s"
        if self.keeps_cache:
            manager.core.keep(number)
            logger.warning(
                "kvtide keeps %s blocks across %s, as the pause asked with clear_cache=false. "
                "Requests will hit what the old weights computed, on the device only.",
                whose,
                cause,
            )
        else:
            manager.core.invalidate(number)
            self._drop_routed_experts(adapter)
            if scheduler.recorder is not None:
                scheduler.recorder.on_reset(adapter)
            logger.info("kvtide has dropped %s cached blocks, after %s", whose, cause)
        for reset in self.resets:
            reset.on_change()
        for connector in self.without_reset:
            connector.on_change(adapter)
        scheduler.publish_events()

    def apply_report(self, report: Report) -> set[Adapter]:
        """Acts on the adapters that the workers have loaded, and returns those that changed."""
        manager, changed = self._manager, set(report.changed)
        changed |= manager.adapters.update_contents(report.contents)
        if report.num_loads >= self._num_loads:
            self._num_loads, manager.adapters.loaded = report.num_loads, report.loaded
        for request in (*self._scheduler.running, *self._scheduler.kv_holding_waiting):
            # Its id may have been given to another adapter.
            name, lora = request.request_id, request.lora_request
            if manager.adapters.is_outdated(request) and manager.core.may_publish(name):
                changed.add(Adapter.of(lora))
        for adapter in sorted(changed):
            self.apply("a new load", adapter)
        # Workers learn the new names of a request's images only when it is admitted again.
        self._preempt(self._would_share_old_embeddings)
        return changed

    def update_from_output(
        self, stock: Callable[..., Any], step: Any, output: ModelRunnerOutput
    ) -> Any:
        """A hook on the scheduler. If a step has loaded new weights, it has read old blocks with
        them. So the adapter's requests lose that step's tokens, and are computed again."""
        if isinstance(output, OutputWithReport) and output.report is not None:
            changed = self.apply_report(output.report)

            def is_affected(request: Request) -> bool:
                return (lora := request.lora_request) is not None and Adapter.of(lora) in changed

            self._preempt(is_affected)
            for request in filter(is_affected, self._scheduler.waiting if changed else ()):
                # One that was preempted for want of room can have tokens in flight too.
                request.drop_stale_output = True
                if request.num_preemptions and (stats := request.prefill_stats) is not None:
                    stats.set(request.num_prompt_tokens, 0, 0)
        return stock(step, output)

    def _try_schedule_encoder_inputs(
        self, stock: Callable[..., object], request: Request, *args: Any, **kwargs: Any
    ) -> object:
        """A hook on the scheduler. It gives an outdated request's images names of their own."""
        if self._would_share_old_embeddings(request):
            self._scheduler.encoder_cache_manager.free(request)
            for feature in request.mm_features:
                feature.identifier = _own_prefix(request) + feature.identifier
        return stock(request, *args, **kwargs)

    def _would_share_old_embeddings(self, request: Request) -> bool:
        """vLLM names an embedding by the adapter's name and path, which all its versions have."""
        return (
            self._adapts_encoder
            and self._manager.adapters.is_outdated(request)
            and not all(
                it.identifier.startswith(_own_prefix(request)) for it in request.mm_features
            )
        )

    @property
    def _adapts_encoder(self) -> bool:
        lora_config = self._scheduler.lora_config
        return lora_config is not None and lora_config.enable_tower_connector_lora

    def _drop_embeddings(self, adapter: Adapter | None) -> None:
        """Empties vLLM's cache of images and audio, from which wrong blocks would be computed."""
        scheduler, cache = self._scheduler, self._scheduler.encoder_cache_manager
        is_affected = adapter is None or self._adapts_encoder
        # An encoder-decoder model shares no embeddings between requests.
        if is_affected and not scheduler.is_encoder_decoder and cache.cached:
            self._preempt(lambda request: bool(cache.get_cached_input_ids(request)))
            self._reset_encoder_cache()

    def _drop_routed_experts(self, adapter: Adapter | None) -> None:
        """Empties vLLM's store of the experts that each block's tokens were routed to.

        vLLM can do that only for the whole cache, and only while no request has blocks.
        """
        scheduler = self._scheduler
        if (store := scheduler.aux_output_connector) is None:
            return
        if adapter is None and not (scheduler.running or scheduler.kv_holding_waiting):
            store.reset()
        else:
            logger.warning(
                "vLLM may return the old weights' routed experts for prefixes that it has seen, "
                "until the prefix cache is reset."
            )

    def _preempt(self, is_affected: Callable[[Request], bool]) -> None:
        scheduler = self._scheduler
        # Each goes to the head of the queue, so this keeps their order.
        for request in reversed(list(filter(is_affected, scheduler.running))):
            scheduler.running.remove(request)
            scheduler.preempt_between_steps(request)


def _own_prefix(request: Request) -> str:
    return f"outdated {request.request_id}:"
