"""On a server that has learned other traffic, adaptive eviction keeps the hits that LRU would get.

rust/core/tests/hit_rates compares the two on far more workloads, without vLLM's scheduler.
"""

import heapq
import random
from itertools import count

import pytest
from vllm.v1.outputs import ModelRunnerOutput

from support.bare_scheduler import build_scheduler, engine_config, new_request, stock_hasher

BLOCK, POOL_TOKENS = 16, 16_000


class Server:
    """vLLM's scheduler with no worker, serving one request at a time."""

    def __init__(self, is_async, **settings):
        config = engine_config("kvtide", async_scheduling=is_async, max_model_len=4096, **settings)
        self._scheduler = build_scheduler(config, POOL_TOKENS // BLOCK + 1)
        self._hasher, self._names = stock_hasher(BLOCK), map(str, count())
        self.rng = random.Random(0)
        self.chat = self._slow_chat()

    def text(self, num_tokens):
        return self.rng.choices(range(1000), k=num_tokens)

    def reset(self):
        assert self._scheduler.reset_prefix_cache()

    def serve(self, prompt, reads_cache=True, **fields):
        """Returns the length of the hit."""
        name, scheduler = next(self._names), self._scheduler
        request = new_request(name, prompt, 1, self._hasher, **fields)
        if not reads_cache:
            request.prefix_cache_hit_limit = 0
        scheduler.add_request(request)
        step = scheduler.schedule()
        scheduler.update_from_output(step, ModelRunnerOutput([name], sampled_token_ids=[[0]]))
        return step.scheduled_new_reqs[0].num_computed_tokens

    def serve_chat(self, num_requests):
        return sum(self.serve(next(self.chat)) for _ in range(num_requests))

    def ask_about(self, documents):
        """Returns the share of the documents' tokens that hit."""
        return sum(self.serve(it + self.text(4)) for it in documents) / sum(map(len, documents))

    def _slow_chat(self):
        """Turns that come back hundreds of requests later, when LRU has long evicted them."""
        due = []
        for now in count():
            history = heapq.heappop(due)[1] if due and due[0][0] <= now else self.text(100)
            prompt = history + self.text(self.rng.randint(20, 80))
            if self.rng.random() < 0.45:
                heapq.heappush(due, (now + self.rng.randint(150, 400), prompt))
            yield prompt


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def is_async(request):
    return request.param


@pytest.fixture
def warm(is_async):
    server = Server(is_async)
    server.serve_chat(1500)
    assert server.serve_chat(500) > 5000, "the policy has learned that reuse comes late"
    return server


def test_a_new_set_of_documents_hits_on_its_second_pass(warm):
    for num_documents in (2, 5, 20, 50, 88):
        documents = [warm.text(POOL_TOKENS // 100) for _ in range(num_documents)]
        assert [warm.ask_about(documents) for _ in range(2)] == [0, 1], num_documents
        warm.serve_chat(300)


def test_a_follow_up_five_requests_later_hits(warm):
    for _ in range(20):
        warm.serve(prompt := warm.text(160))
        warm.serve_chat(5)
        assert warm.ask_about([prompt]) == 1
        warm.serve_chat(40)


def test_every_batch_of_a_rollout_hits(warm):
    for _ in range(5):
        prompts = [warm.text(496) for _ in range(24)]
        assert [warm.ask_about(prompts) for _ in range(4)] == [0, 1, 1, 1]


@pytest.mark.parametrize(("num_uses", "num_prefixes"), [(4, 4), (20, 25)])
def test_a_prefix_that_is_proven_hot_survives_a_burst(warm, num_uses, num_prefixes):
    prefixes = [warm.text(256) for _ in range(num_prefixes)]
    for _ in range(num_uses):
        warm.ask_about(prefixes)
    warm.ask_about([warm.text(400) for _ in range(5 * POOL_TOKENS // 400)])
    assert warm.ask_about(prefixes) == 1


def test_urgent_prompts_that_never_come_back_do_not_displace_the_chat(is_async):
    def chat_hit_rate(priority):
        server, conversations = Server(is_async, scheduling_policy="priority"), []
        num_hit = num_asked = 0
        for now in range(1500):
            if server.rng.random() < 0.1:
                server.serve(server.text(160))
                continue
            is_new = len(conversations) < 30
            history = [] if is_new else conversations.pop(server.rng.randrange(30))
            prompt = history + server.text(160 if is_new else 20)
            hit = server.serve(prompt, priority=priority)
            if now >= 750:
                num_hit, num_asked = num_hit + hit, num_asked + len(prompt)
            if server.rng.random() < 0.85:
                conversations.append(prompt)
        return num_hit / num_asked

    assert min(chat_hit_rate(10), chat_hit_rate(1000)) >= chat_hit_rate(0) - 0.01 > 0.6


@pytest.mark.parametrize("cause", ["a reset", "a request that skips the cache"])
def test_a_miss_that_lru_would_have_too_leaves_a_hot_prefix_protected(cause):
    server = Server(is_async=False)
    prefix = server.text(1600)
    server.ask_about([prefix] * 30)
    if cause == "a reset":
        server.reset()
    server.serve(prefix + server.text(4), reads_cache=cause == "a reset")
    server.ask_about([server.text(400) for _ in range(100)])
    assert server.ask_about([prefix]) == 1


def test_priority_keeps_nothing_on_a_server_that_has_never_seen_a_reuse():
    server = Server(is_async=False, scheduling_policy="priority")
    server.ask_about([server.text(160) for _ in range(1000)])
    documents = [server.text(160) for _ in range(20)]
    assert [server.serve([*it, 0], priority=10) for it in documents * 2][20:] == [160] * 20
