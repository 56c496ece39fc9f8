"""vLLM's `KVCacheManager` and ours get the same seeded random calls, and must answer alike.

Empty blocks are interchangeable, and the two hand them out in different orders. So each block is
paired with its twin as it is allocated, and every later answer must name that same twin.
"""

import random
from collections import Counter

import pytest
import torch
from vllm.v1.request import RequestStatus

from support.adjusted_stock import adjust
from support.bare_scheduler import (
    attention_group,
    build_scheduler,
    new_request,
    state_group,
    stock_hasher,
)
from support.oracle import models
from support.oracle.engine import checked_config
from support.oracle.traffic import smallest_pool
from support.vllm_releases import IS_0_35

MAX_MODEL_LEN = 64
INTERRUPTED = [RequestStatus.PREEMPTED, RequestStatus.FINISHED_ABORTED]
COMPLETE = [RequestStatus.FINISHED_STOPPED]


class Pair:
    def __init__(self, rng, configs, groups):
        self.rng, self.twins, self.seen = rng, {0: 0}, Counter()
        if any(group.manager_cls.__name__ == "MambaManager" for group in groups):
            # Room enough that no request is cramped.
            num_blocks = smallest_pool(configs[0], groups) + 2 * len(groups) + rng.randrange(30)
        else:
            num_blocks = rng.randint(8, 40) * len(groups)
        stock, self.scheduler = (build_scheduler(it, num_blocks, groups) for it in configs)
        self.stock, self.ours = stock.kv_cache_manager, self.scheduler.kv_cache_manager
        self.taken = adjust(self.stock)
        self.hasher = stock_hasher(stock.hash_block_size, lookahead=stock.num_hash_lookahead_tokens)
        self.requests, self.deferred = [], []

    def both(self, call):
        stock, ours = call(self.stock), call(self.ours)
        assert ours == stock, (ours, stock)
        return ours

    def same_blocks(self, stock, ours):
        for stock_row, our_row in zip(stock, ours, strict=True):
            for block, twin in zip(stock_row, our_row, strict=True):
                if block in self.taken:
                    self.taken.remove(block)
                    self.twins[block] = twin
                assert self.twins[block] == twin

    def allocate(self, request, call):
        """Whether both found room."""
        stock, ours = call(self.stock), call(self.ours)
        assert (ours is None) == (stock is None)
        tables = [it.get_blocks(request.request_id) for it in (self.stock, self.ours)]
        self.same_blocks(*(it.get_block_ids() for it in tables))
        self.same_blocks(*(it.get_unhashed_block_ids_all_groups() for it in tables))
        if len(self.ours.layout.groups) == 1:
            self.same_blocks(*([it.get_unhashed_block_ids()] for it in tables))
        if ours is not None and request.status == RequestStatus.RUNNING:
            self.same_blocks(stock.get_block_ids(), ours.get_block_ids())
        (copies, held), (our_copies, hold) = (
            it.take_kv_cache_block_copies() for it in (self.stock, self.ours)
        )
        self.same_blocks(copies, our_copies)
        self.stock.block_pool.free_blocks(held)
        self.ours.block_pool.free_blocks(hold)
        if not IS_0_35:
            self.same_checkpoints()
        # A copy overwrites the whole block, so we do not zero it first.
        zeroed = set(self.stock.take_new_block_ids()) - {copy.dst_block_id for copy in copies}
        assert sorted(self.ours.take_new_block_ids()) == sorted(map(self.twins.get, zeroed))
        self.seen.update(copied=len(copies), zeroed=len(zeroed), refused=ours is None)
        return ours is not None

    def same_checkpoints(self):
        (orders, held), (our_orders, hold) = (
            it.take_mamba_prefill_checkpoints() for it in (self.stock, self.ours)
        )
        assert our_orders.keys() == orders.keys()
        for group, by_request in orders.items():
            for name, (offset, block) in by_request.items():
                our_offset, twin = our_orders[group][name]
                assert our_offset == offset
                self.same_blocks([[block]], [[twin]])
        self.stock.block_pool.free_blocks(held)
        self.ours.block_pool.free_blocks(hold)

    def having(self, *statuses):
        matches = [request for request in self.requests if request.status in statuses]
        return self.rng.choice(matches) if matches else None

    def chunk(self, request, start):
        """After the split, an encoder's budget can still end a chunk anywhere."""
        rest = request.num_tokens - start
        offered = self.rng.choice([rest, self.rng.randint(1, rest)])
        chunk = self.ours.split(request, start, offered)
        return chunk if self.rng.random() < 0.8 else self.rng.randint(1, chunk)

    def new_request(self):
        rng = self.rng
        earlier = rng.choice([[], *(list(r.all_token_ids) for r in self.requests[-6:])])
        shared = earlier[: rng.choice([rng.randrange(48), 48])]
        prompt = shared + rng.choices(range(2), k=rng.randint(1, 12))
        salt = rng.choice([None] * 9 + ["salt"])
        request = new_request(str(len(self.requests)), prompt, 99, self.hasher, cache_salt=salt)
        self.requests.append(request)
        return request

    def admit(self):
        rng = self.rng
        if not (request := self.having(RequestStatus.PREEMPTED)) or rng.random() < 0.5:
            request = self.new_request()
        self.both(lambda manager: manager.get_num_cached_tokens(request))
        limit = rng.choice([None, None, rng.randrange(40)])
        if self.ours.layout.partial_hash_hits:
            limit = None
        hits = {it: it.get_computed_blocks(request, limit) for it in (self.stock, self.ours)}
        num_hit, request.shared_prefix_boundary = self.both(lambda manager: hits[manager][1:])
        self.same_blocks(*(hit[0].get_block_ids() for hit in hits.values()))

        unit, num_loaded = self.scheduler.block_size, 0
        if num_hit % unit == 0 and rng.random() < 0.1 and self.ours.enable_caching:
            num_loaded = rng.randint(0, max(request.num_tokens - 2 - num_hit, 0)) // unit * unit
        num_new = self.chunk(request, num_hit + num_loaded)
        terms = {
            "num_lookahead_tokens": rng.choice([0, 3]),
            "num_external_computed_tokens": num_loaded,
            "num_encoder_tokens": rng.randrange(20),
            # Where rows shed blocks, our gate counts more than stock's.
            "full_sequence_must_fit": rng.random() < 0.5
            and all(group.max_blocks_per_request is None for group in self.ours.layout.groups),
            "has_scheduled_reqs": rng.random() < 0.8,
            # In an empty pool we keep no reserve for drafts.
            "reserved_blocks": rng.choice([0, 0, 2]) * bool(self.ours.usage),
        }

        def allocate(manager):
            return manager.allocate_slots(request, num_new, num_hit, hits[manager][0], **terms)

        if num_loaded and self.ours.block_pool.get_num_free_blocks() < 24:
            return  # Stock does not count the block that a state is loaded into.
        if self.allocate(request, allocate):
            self.both(lambda manager: manager.record_prefix_cache_stats(request, num_hit))
            request.status = RequestStatus.RUNNING
            request.num_computed_tokens = num_hit + num_loaded + num_new
            self.seen.update(hit=num_hit > 0, miss=num_hit == 0, loaded=num_loaded > 0)
            self.seen.update(junction=request.shared_prefix_boundary > 0)
            self.sample(request, 1)

    def advance(self):
        request = self.having(RequestStatus.RUNNING)
        if not request or request.num_tokens >= MAX_MODEL_LEN - 4:
            return
        start, num_drafts = request.num_computed_tokens, 0
        if start + 1 == request.num_tokens and request.num_output_tokens:
            num_drafts = self.rng.randint(0, self.scheduler.num_spec_tokens)
        num_new = self.chunk(request, start)
        if self.allocate(request, lambda it: it.allocate_slots(request, num_new + num_drafts)):
            request.num_computed_tokens += num_new
            self.sample(request, 1 + self.rng.randint(0, num_drafts))

    def sample(self, request, num_accepted):
        if request.num_computed_tokens == request.num_tokens:
            request.append_output_token_ids(self.rng.choices(range(2), k=num_accepted))
            request.num_computed_tokens += num_accepted - 1
            self.both(lambda manager: manager.cache_blocks(request, request.num_computed_tokens))
        self.both(lambda manager: manager.estimate_cached_tokens(request))

    def end(self):
        if not (request := self.having(RequestStatus.RUNNING)):
            return
        is_decoding = (
            request.num_computed_tokens + 1 == request.num_tokens > request.num_prompt_tokens
        )
        request.status = self.rng.choice(INTERRUPTED + COMPLETE * 3 * is_decoding)
        if self.rng.random() < 0.3:
            # Stock frees groups first to last, but deferred ones last to first. We have one order.
            groups = self.stock.get_blocks(request.request_id).blocks
            stock = [block for group in reversed(groups) for block in group]
            self.stock.pop_blocks_for_free(request)
            self.deferred.append((stock, self.ours.pop_blocks_for_free(request)))
        else:
            self.both(lambda manager: manager.free(request))
        request.num_computed_tokens = 0
        request.num_preemptions += 1

    def release(self):
        if self.deferred:
            stock, ours = self.deferred.pop(0)
            self.stock.block_pool.free_blocks(reversed(stock))
            self.ours.block_pool.free_blocks(reversed(ours))

    def evict(self):
        block = self.rng.choice(self.stock.block_pool.blocks[1:])
        if block.block_hash is None:
            return
        self.stock.evict_blocks({block.block_id})
        self.ours.evict_blocks({self.twins[block.block_id]})

    def reset(self):
        self.seen["reset"] += self.both(lambda manager: manager.reset_prefix_cache())

    def compare(self):
        self.both(lambda manager: manager.block_pool.get_num_free_blocks())
        self.both(lambda manager: round(manager.usage, 9))
        self.both(lambda manager: manager.make_prefix_cache_stats())
        blocks = self.stock.block_pool.blocks
        cached = {self.twins[it.block_id] for it in blocks if it.block_hash is not None}
        assert cached == set(filter(self.ours.core.is_published, range(len(blocks))))
        self.ours.check_integrity()
        self.both(lambda manager: manager.new_step_starts())


FULL = attention_group(4)
DENSELY, EVERY_16 = ({"prefix_cache_retention_interval": it} for it in (None, 16))
EAGLE = {"drafts": 2, "reads_ahead": 1}
UNCACHED = {"enable_prefix_caching": False}
FINE = {"prefix_match_unit": 2}

# The groups, the engine's settings, and what must come up besides misses, refusals and resets.
LAYOUTS = {
    "one group": ([FULL], {}, "hit loaded"),
    "watermark": ([FULL], {"watermark": 0.2}, "hit"),
    "look-ahead": ([FULL], EAGLE, "hit"),
    "no caching": ([FULL], UNCACHED, ""),
    "sharded": ([attention_group(2)], {"shards": 2}, "hit"),
    "two sizes": ([attention_group(2), FULL], {}, "hit"),
    "two precisions": ([FULL, attention_group(4, torch.float16)], {}, "hit zeroed"),
    "sink": ([models.sink_group(4)], {}, "hit"),
    "cross attention": ([FULL, models.cross_group(4)], UNCACHED, ""),
    "circular buffer": ([FULL, models.circular_group(2)], {}, "hit"),
    "chunked": ([FULL, models.chunked_group(4, 12)], {}, "hit junction"),
    "prompt and window": ([models.prompt_and_window_group(4, 3)], {"drafts": 3}, "hit"),
    "window": ([FULL, models.window_group(4, 7)], {}, "hit junction loaded"),
    "window, densely": ([attention_group(16), models.window_group(4, 7)], DENSELY, "hit"),
    "window, periodic": ([FULL, models.window_group(4, 6)], EVERY_16 | EAGLE, "hit"),
    "window alone": ([models.window_group(4, 9, extra_retained_tokens=2)], DENSELY, "hit"),
    "replayed window": ([FULL, models.window_group(4, 8, bounded_replay=True)], {}, "hit"),
    "draft window": ([FULL, models.draft_window_group(4, 9, 2)], {"drafts": 2}, "hit junction"),
    "draft window, densely": ([FULL, models.draft_window_group(4, 9, 0)], DENSELY, "hit"),
    "uncached state": ([FULL, state_group(64, 2, is_cached=False)], UNCACHED | EAGLE, "zeroed"),
    "state": (models.hybrid(4, num_states=2), {}, "hit junction loaded zeroed"),
    "state alone": ([state_group(4)], {}, "hit"),
    "state, densely": (models.hybrid(4, 2), DENSELY | {"drafts": 2}, "hit"),
    "checkpoints": (models.hybrid(4, 2, 2), EAGLE, "hit junction"),
    "checkpoints, densely": (models.hybrid(4, 0, 4), DENSELY, "hit"),
    "inside blocks": (models.hybrid(8), FINE, "hit copied"),
    "inside blocks, checkpoints": (models.hybrid(8, 2, 2), FINE | EAGLE, "hit copied"),
    "inside blocks, junctions": (
        [attention_group(2), state_group(8)],
        {"enable_mamba_shared_prefix_checkpoint": True},
        "hit copied junction",
    ),
}
if IS_0_35:
    LAYOUTS["state, periodic"] = (models.hybrid(4, 2), EVERY_16 | EAGLE, "hit junction")


def config_for(backend, groups, shards=1, **settings):
    block_size = min(group.block_size for group in groups)
    # Only LRU has stock's order.
    options = {"kv_cache_backend": backend, "kv_cache_backend_config": {"eviction": "lru"}}
    settings["additional_config"] = options
    config = checked_config(backend, block_size=block_size, max_model_len=MAX_MODEL_LEN, **settings)
    config.parallel_config.decode_context_parallel_size = shards
    return config


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_managers_answer_alike(layout):
    (groups, settings, expected), seen = LAYOUTS[layout], Counter()
    configs = [config_for(backend, groups, **settings) for backend in ("default", "kvtide")]
    for seed in range(12):
        print("seed", seed)
        pair = Pair(random.Random(seed), configs, groups)
        calls = [pair.admit, pair.advance, pair.end, pair.release, pair.evict, pair.reset]
        for call in pair.rng.choices(calls, weights=[15, 60, 15, 9, 2, 1], k=600):
            call()
            pair.compare()
        seen += pair.seen
    assert {"miss", "refused", "reset", *expected.split()} <= seen.keys()
