"""The host tier under the checked worker: copies that end late, stall or fail, and traffic."""

from functools import partial

from vllm.v1.core.sched.interface import PauseState

from kvtide.vllm._host.sleep import SleepHooks
from kvtide.vllm._host.worker import Report
from support.bare_scheduler import BLOCK_BYTES
from support.oracle.traffic import Traffic
from support.oracle.transfers import Transfers


def with_host(num_blocks, num_workers=1, **options):
    """The engine arguments for a host tier."""
    options["host"] = num_blocks * BLOCK_BYTES * num_workers
    return {"additional_config": {"kv_cache_backend": "kvtide", "kv_cache_backend_config": options}}


def random_policies(rng):
    eviction = rng.choice(["adaptive", "adaptive", "lru"])
    return {"eviction": eviction, "admission": rng.choice(["adaptive", "stock"])}


class HostTransfers(Transfers):
    """A copy reads and writes each block at some moment between its start and its end."""

    is_stalled = False
    never_ends = False
    """Whether a stall outlasts even the wait before a sleep."""
    failure_rate = 0.0

    def __init__(self, engine):
        super().__init__(engine)
        self._has_failed = {}

    def start(self, it):
        for number in (it.store_event, it.load_event):
            fails = self.failure_rate and self.engine.rng.random() < self.failure_rate
            self._has_failed[number] = bool(fails)
        assert set(it.store_cpu_blocks + it.load_cpu_blocks) <= set(range(self.num_host_blocks))
        if it.store_gpu_blocks:
            pairs = list(zip(it.store_gpu_blocks, it.store_cpu_blocks, strict=True))
            self.under_way["store", it.store_event] = pairs, self.num_ranks
        if it.load_gpu_blocks:
            pairs = list(zip(it.load_cpu_blocks, it.load_gpu_blocks, strict=True))
            self.under_way["load", it.load_event] = pairs, it.load_event_to_reqs[it.load_event]

    @property
    def num_host_blocks(self):
        return self.engine.manager.layout.num_host_blocks

    def finish_some(self):
        rng = self.engine.rng
        for name in [] if self.is_stalled else list(self.under_way):
            (kind, number), (pairs, to_report) = name, self.under_way[name]
            ends = rng.random() < self.chance_of_ending
            for _ in range(len(pairs) if ends else rng.randint(0, len(pairs)) // 2):
                self._copy(name, *pairs.pop(rng.randrange(len(pairs))))
            # One worker alone says that a copy has failed.
            failed = {number} if self._has_failed[number] else set()
            if ends:
                del self.under_way[name]
            if ends and kind == "load":
                self._report.finished_recving.update(to_report)
                self._tell(Report({}, failed))
            elif ends:
                self._tell(
                    Report({number: to_report}, failed if to_report == self.num_ranks else set())
                )
            elif kind == "store" and to_report > 1:
                # One worker is quicker than the others.
                self.under_way[name] = pairs, to_report - 1
                self._tell(Report({number: 1}, failed if to_report == self.num_ranks else set()))
        return self.take_report()

    def collective_rpc(self, _wait_for_copies, args):
        """Stands for the executor. The copies end now, and are reported later."""
        outcomes = {number: not failed for number, failed in self._has_failed.items()}
        for name, (pairs, _) in self.under_way.items():
            if self.never_ends:
                del outcomes[name[1]]
            while pairs and not self.never_ends:
                self._copy(name, *pairs.pop())
        return [outcomes] * self.num_ranks

    def sleep(self):
        """The device's contents turn to poison, and the host's stay."""
        engine, scheduler, tier = self.engine, self.engine.scheduler, self.engine.manager.host
        reset = partial(scheduler.reset_prefix_cache, reset_running_requests=True)
        tier.core.flush()
        scheduler.set_pause_state(PauseState.PAUSED_ALL)
        while scheduler.has_requests() or engine._in_flight:
            engine.settle() if engine._in_flight else engine.dispatch()
        # vLLM cannot reset while a streamed session has blocks between two turns.
        if not scheduler.kv_holding_waiting:
            SleepHooks(tier, self)._reset_caches(reset, reset_connector=False)
            assert not any(pairs for pairs, _ in self.under_way.values()), (
                "a copy outlives its memory"
            )
            engine.worker.memory.blocks.clear()
        scheduler.set_pause_state(PauseState.UNPAUSED)

    def _copy(self, name, source, destination):
        """A copy that fails leaves poison."""
        kind, number = name
        if self._has_failed[number]:
            self.seen[f"failed {kind}s"] += 1
            (self.host if kind == "store" else self.engine.worker.memory.blocks)[destination] = {}
        elif kind == "store":
            self._store([source], [destination])
        else:
            self.write(destination, self.host.get(source, {}))


class HostTraffic(Traffic):
    """Prompts come back after a long time. Copies stall or fail, weights change, and it sleeps."""

    reach = 16
    most_idle_steps = 60
    transfers_class = HostTransfers

    def __init__(self, engine):
        super().__init__(engine)
        self.copies = self.transfers_class(engine)
        self.copies.failure_rate = 0.05
        self._stalled_for = 0

    def run(self, num_steps):
        seen = super().run(num_steps) + self.copies.seen
        manager = self.engine.manager
        seen["host hits"] += manager.host.num_hit_tokens
        seen["not loaded"] += manager.missed_tokens["not_loaded"]
        assert manager.reset_prefix_cache()
        assert manager.host.core.stats[:2] == (0, 0), "a host block has leaked"
        return seen

    def _disturb(self):
        super()._disturb()
        rng, is_copying = self.rng, bool(self.copies.under_way)
        self._stalled_for -= 1
        if is_copying and rng.random() < 0.005:
            self._stalled_for = 80
        self.copies.is_stalled = self._stalled_for > 0
        # A stalled load keeps the blocks that it writes to, and a long request may need them.
        if self.copies.is_stalled and any(kind == "load" for kind, _ in self.copies.under_way):
            self._num_idle_steps = 0
        if rng.random() < 0.02:
            self._evict_by_id()
        if self.scheduler.kv_holding_waiting:
            return
        if rng.random() < 0.005:
            self._change_weights()
            self.seen["resets during a copy"] += is_copying
        elif rng.random() < 0.005:
            self.copies.sleep()
            self.seen["sleeps"] += 1

    def _change_weights(self):
        """All that both tiers hold turns to poison."""
        assert self.scheduler.reset_prefix_cache(reset_running_requests=True)
        self.engine.worker.memory.blocks.clear()
        self.copies.host.clear()

    def _finish(self):
        self.copies.is_stalled = False
        super()._finish()
