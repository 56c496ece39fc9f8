"""Two checked engines compete for one budget, for as many requests as `--soak-requests` says."""

import gc
import random
from collections import Counter, deque

import psutil
from vllm.v1.request import RequestStatus

from support.bare_scheduler import attention_group
from support.oracle import models
from support.oracle.connector import transfer_config
from support.oracle.elastic import Device
from support.oracle.engine import CheckedEngine
from support.oracle.host import HostTransfers, with_host
from support.oracle.memory import continuation

MAX_LENGTH, BLOCK, POOL, BUDGET = 40, 4, 72, 96
REQUESTS_A_BURST = 250
# Eight bytes a request would show in the long run.
MOST_GROWTH = 6 << 20


class DeviceClient:
    """Unlike `Traffic`, it checks each answer as it ends and then forgets the request."""

    def __init__(self, name, groups, **settings):
        sizes = {"max_model_len": MAX_LENGTH, "block_size": BLOCK, "max_num_seqs": 12}
        self.engine = CheckedEngine("kvtide", POOL, groups, **sizes, **settings)
        self.device = Device(self.engine, 4, BUDGET, name, failure_rate=0.02)
        self.scheduler, self.rng = self.engine.scheduler, random.Random(name)
        self.seen = Counter()
        self._live, self._recent = {}, deque([[]], maxlen=32)

    def step(self, num_wanted):
        rng, scheduler = self.rng, self.scheduler
        while len(self._live) < num_wanted:
            self._add()
        if self._live and rng.random() < 0.05:
            scheduler.finish_requests(rng.choice(list(self._live)), RequestStatus.FINISHED_ABORTED)
        # vLLM cannot reset under a load by a user's connector.
        if rng.random() < 0.002 and not self.engine.manager.has_users_connector:
            self.seen["resets"] += scheduler.reset_prefix_cache(reset_running_requests=True)
        self.engine.step()
        self._collect()

    def finish(self):
        for _ in range(2):
            self.engine.drain()
            self.engine.step()
        self.engine.drain()
        self._collect()
        assert not self._live
        assert self.engine.manager.usage == 0
        self.engine.manager.check_integrity()

    def _add(self):
        rng, name = self.rng, str(self.seen["requests"])
        earlier = rng.choice(self._recent)
        shared = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])]
        prompt = (shared + rng.choices(range(3), k=rng.randint(1, 9)))[: MAX_LENGTH - 8]
        if self.engine.manager.has_users_connector and rng.random() < 0.3:
            end = rng.randrange(len(prompt)) // BLOCK * BLOCK
            self.scheduler.connector.offers[name] = (end, rng.random() < 0.6)
            if rng.random() < 0.2:
                self.engine.failing_loads.add(name)
        self._live[name] = self.engine.add(
            name, prompt, rng.randint(1, 8), priority=rng.randrange(3)
        )
        self.seen["requests"] += 1

    def _collect(self):
        for name in [it for it in self._live if it not in self.scheduler.requests]:
            request, answer = self._live.pop(name), self.engine.answers.pop(name, [])
            is_aborted = request.status == RequestStatus.FINISHED_ABORTED
            length = len(answer) if is_aborted else request.max_tokens
            assert answer == continuation(request.prompt_token_ids, length), name
            self.engine.failing_loads.discard(name)
            self.engine.outputs.pop(name, None)
            self.seen["aborts"] += is_aborted
            self.seen["preemptions"] += request.num_preemptions
            self.seen["hits"] += any(self.engine.admitted_at.pop(name, []))
            self._recent.append(list(request.all_token_ids))


def count_failed_loads(engine):
    update = engine.scheduler.update_from_output

    def counting(step, result):
        if result.kv_connector_output:
            engine.seen["failed loads"] += len(result.kv_connector_output.failed_recving)
        return update(step, result)

    engine.scheduler.update_from_output = counting


def resident_bytes():
    gc.collect()
    return psutil.Process().memory_info().rss


def test_a_long_run_ends_with_every_block_free_and_flat_memory(ledger, pytestconfig):
    num_requests = pytestconfig.getoption("--soak-requests")
    settings = {"scheduling_policy": "priority", "drafts": 1, **with_host(POOL)}
    dense = DeviceClient("dense", [attention_group(BLOCK)], **settings)
    copies = HostTransfers(dense.engine)
    hybrid = DeviceClient(
        "hybrid", models.hybrid(BLOCK), async_scheduling=True, kv_transfer_config=transfer_config()
    )
    count_failed_loads(hybrid)
    busy, quiet, warm = dense, hybrid, None
    while (done := dense.seen["requests"] + hybrid.seen["requests"]) < num_requests:
        if warm is None and done >= num_requests // 10:
            warm = resident_bytes()
        last = busy.seen["requests"] + REQUESTS_A_BURST
        for step in range(100 * REQUESTS_A_BURST):
            busy.step(num_wanted=14)
            if step % 4 == 0:
                quiet.step(num_wanted=1)
            assert busy.device.account.mapped + quiet.device.account.mapped <= BUDGET
            if busy.seen["requests"] >= last:
                break
        else:
            raise AssertionError("the busy engine has stalled")
        busy.finish()
        if busy.rng.random() < 0.2:
            busy.seen["resets"] += busy.scheduler.reset_prefix_cache()
        busy, quiet = quiet, busy
    busy.finish()

    growth = resident_bytes() - warm
    seen = dense.seen + hybrid.seen + dense.device.seen + hybrid.device.seen
    seen["merges"] = dense.engine.manager.num_merged_blocks
    seen += copies.seen
    print(dict(seen), f"memory grew by {growth} bytes")
    kinds = ("aborts", "preemptions", "hits", "resets", "failed loads", "unmaps", "merges")
    assert all(seen[kind] for kind in (*kinds, "blocks loaded"))
    assert growth < MOST_GROWTH
