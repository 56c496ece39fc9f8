"""Routers in front of an engine with a host tier foresee its hits, from KV events alone."""

import random
from collections import Counter, deque

import pytest
from vllm.distributed.kv_events import BlockRemoved

from support.bare_scheduler import attention_group
from support.oracle.engine import CheckedEngine
from support.oracle.host import HostTransfers, with_host
from support.oracle.models import hybrid
from support.oracle.router import EVENTS, Router, Tree

BLOCK_SIZE = 16
FULL = {"xargs": {"kv_cache_report_mode": "full"}}


def names_of(parent, tokens, size=BLOCK_SIZE):
    """A router's own names for the blocks of some tokens."""
    starts = range(0, len(tokens) - size + 1, size)
    return [parent := hash((parent, *tokens[start : start + size])) for start in starts]


class TreeAndEdges:
    """Like Dynamo: a hit starts in a tree of the device, and goes on along the host's edges."""

    def __init__(self):
        self.device, self.on_host, self.edges = Tree("GPU"), set(), {}

    def apply(self, event):
        self.device.apply(event)
        if isinstance(event, BlockRemoved):
            self.on_host -= set(event.block_hashes if event.medium == "CPU" else ())
        elif event.token_ids:
            parent = event.parent_block_hash
            for index, digest in enumerate(event.block_hashes):
                tokens = event.token_ids[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]
                self.edges[parent, *tokens] = parent = digest
            self.on_host |= set(event.block_hashes if event.medium == "CPU" else ())

    def foresees(self, prompt):
        parent, hit = None, 0
        for held in (self.device.blocks, self.on_host):
            while (child := self.edges.get((parent, *prompt[hit : hit + BLOCK_SIZE]))) in held:
                parent, hit = child, hit + BLOCK_SIZE
        return hit


class SmallerBlocks:
    """Like llm-d: it cuts blocks into its own size, and needs the parent in some tier."""

    SIZE = 4

    def __init__(self):
        self.names, self.media = {}, {}

    def apply(self, event):
        if isinstance(event, BlockRemoved):
            for digest in filter(self.names.__contains__, event.block_hashes):
                for name in self.names[digest]:
                    self.media[name].discard(event.medium)
                if not self.media[name]:
                    del self.names[digest]
        elif (parent := event.parent_block_hash) is None or parent in self.names:
            names = names_of(parent and self.names[parent][-1], event.token_ids, self.SIZE)
            for index, name in enumerate(names):
                digest = event.block_hashes[index * self.SIZE // BLOCK_SIZE]
                if name not in self.names.setdefault(digest, []):
                    self.names[digest].append(name)
                self.media.setdefault(name, set()).add(event.medium)

    def foresees(self, prompt):
        is_held = [bool(self.media.get(name)) for name in names_of(None, prompt, self.SIZE)]
        return [*is_held, False].index(False) * self.SIZE


class Served:
    """An engine whose device holds a few conversations, and whose host holds most."""

    def __init__(self, groups=None, num_host_blocks=200):
        sizes = {"max_model_len": 400, "max_num_batched_tokens": 64, "max_num_seqs": 4}
        groups = groups or [attention_group(BLOCK_SIZE)]
        self.engine = CheckedEngine(
            "kvtide", 64, groups, **sizes, **EVENTS, **with_host(num_host_blocks)
        )
        HostTransfers(self.engine)
        self.events = []
        self.engine.scheduler.kv_event_publisher = self

    def publish(self, batch):
        self.events += [event for event in batch.events if event.group_idx == 0]

    def serve(self, prompt, index, **fields):
        hit = self.engine.serve(prompt, 3, **fields)
        self.engine.scheduler.publish_events()
        for event in self.events:
            index.apply(event)
        self.events.clear()
        return hit


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("index_type", [TreeAndEdges, SmallerBlocks])
@pytest.mark.parametrize("model", ["dense", "hybrid"])
def test_an_index_foresees_the_hits(model, index_type, restarts):
    served, index = Served(hybrid(BLOCK_SIZE) if model == "hybrid" else None), index_type()
    rng = random.Random(0)
    conversations = deque([7] * 32 + rng.choices(range(10, 90), k=70) for _ in range(14))
    num_hit = num_unforeseen = 0
    for turn in range(6):
        is_reporting = restarts and turn == 2
        if is_reporting:
            index = index_type()
        rng.shuffle(conversations)
        for prompt in conversations:
            prompt += rng.choices(range(10, 90), k=rng.randrange(5, 30))
            foreseen = index.foresees(prompt[:-1]) // BLOCK_SIZE * BLOCK_SIZE
            hit = served.serve(prompt, index, **FULL if is_reporting else {})
            num_hit += hit
            if not is_reporting:
                # A hybrid's hit also needs a state, which these routers know nothing of.
                assert foreseen <= hit or model == "hybrid"
                num_unforeseen += max(hit - foreseen, 0)
    # Dynamo's hit does not go back to the device once it has gone on to the host.
    assert num_unforeseen <= (num_hit / 50 if index_type is TreeAndEdges else 0)
    assert served.engine.manager.host.num_hit_tokens > num_hit / 3


def test_a_full_report_has_each_copy_once_however_long_its_request_waits():
    served = Served()
    prompts = [[10 + number] * 161 for number in range(12)]
    for prompt in prompts:
        served.serve(prompt, TreeAndEdges())
    request = served.engine.add("reporting", prompts[0], 1, **FULL)
    served.engine.drain()
    assert served.engine.admitted_at["reporting"] == [160]
    stored = [event for event in served.events if not isinstance(event, BlockRemoved)]
    own = [event for event in stored if event.token_ids[0] == 10]
    assert Counter(event.medium for event in own) == {"CPU": 1, "GPU": 1}
    assert all(event.token_ids == request.prompt_token_ids[:160] for event in own)


def test_blocks_that_outlast_their_parent_are_announced_again_when_it_is_back():
    engine = CheckedEngine("kvtide", 64, **EVENTS)
    router = Router.behind(engine)
    engine.add("first", range(50), 1)
    engine.dispatch()
    head = engine.manager.get_block_ids("first")[0][0]
    engine.drain()
    engine.manager.evict_blocks({head})
    engine.serve(range(20))
    whole, _, removed, stored = router.events
    assert removed.block_hashes == whole.block_hashes[:0:-1]
    assert stored == whole


def test_a_blocks_tokens_go_with_its_last_copy():
    served = Served(num_host_blocks=20)
    for number in range(30):
        served.serve([10 + number] * 161, TreeAndEdges())
    (announcer,) = served.engine.manager.announcers
    assert 63 < len(announcer._blocks) <= 63 + 20
    assert len(announcer._children) < len(announcer._blocks)
