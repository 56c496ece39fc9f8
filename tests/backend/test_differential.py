"""vLLM's `KVCacheManager` and ours get the same seeded random calls, and must answer alike.

Blank blocks are interchangeable, and the two hand them out in different orders. So each block is
paired with its twin as it is allocated, and every later answer must name that same twin.
"""

import random
from collections import Counter

import pytest
import torch
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import RequestStatus

from bare_scheduler import attention_group, new_request, stock_hasher
from kvtide.vllm._manager import CacheManager

MAX_MODEL_LEN = 64


class Pair:
    def __init__(self, rng, groups, hash_block_size, lookahead=0, dcp_world_size=1, **settings):
        self.rng, self.twins, self.seen = rng, {}, Counter()
        self.num_blocks = rng.randint(8, 40) * len(groups)
        self.stock, self.ours = (
            manager(
                kv_cache_config=KVCacheConfig(self.num_blocks, [], groups),
                max_model_len=MAX_MODEL_LEN,
                scheduler_block_size=max(group.block_size for group in groups) * dcp_world_size,
                hash_block_size=hash_block_size,
                num_hash_lookahead_tokens=lookahead,
                dcp_world_size=dcp_world_size,
                collect_stats=True,
                **settings,
            )
            for manager in (KVCacheManager, CacheManager)
        )
        self.hasher = stock_hasher(hash_block_size, lookahead=lookahead)
        self.requests, self.deferred = [], []

    def both(self, call):
        stock, ours = call(self.stock), call(self.ours)
        assert ours == stock
        return ours

    def same_blocks(self, call):
        stock, ours = call(self.stock), call(self.ours)
        assert ours == tuple([self.twins[block] for block in group] for group in stock)

    def allocate(self, call):
        """Whether both found room."""
        stock, ours = call(self.stock), call(self.ours)
        assert (ours is None) == (stock is None)
        if ours is not None:
            for groups in zip(stock.get_block_ids(), ours.get_block_ids(), strict=True):
                self.twins.update(zip(*groups, strict=True))
        return ours is not None

    def having(self, *statuses):
        matches = [request for request in self.requests if request.status in statuses]
        return self.rng.choice(matches) if matches else None

    def admit(self):
        rng = self.rng
        if not (request := self.having(RequestStatus.PREEMPTED)) or rng.random() < 0.5:
            earlier = rng.choice([[], *(list(r.all_token_ids) for r in self.requests[-6:])])
            prompt = earlier[: rng.randrange(40)] + rng.choices(range(2), k=rng.randint(1, 12))
            salt = rng.choice([None] * 9 + ["salt"])
            request = new_request(str(len(self.requests)), prompt, 99, self.hasher, cache_salt=salt)
            self.requests.append(request)
        self.both(lambda manager: manager.get_num_cached_tokens(request))
        limit = rng.choice([None, None, rng.randrange(40)])
        num_hit = self.both(lambda manager: manager.get_computed_blocks(request, limit)[1])
        self.same_blocks(lambda m: m.get_computed_blocks(request, limit)[0].get_block_ids())
        num_new = rng.randint(1, request.num_tokens - num_hit)
        terms = {
            "num_lookahead_tokens": rng.choice([0, 3]),
            "full_sequence_must_fit": rng.random() < 0.5,
            "has_scheduled_reqs": rng.random() < 0.8,
        }

        def allocate(manager):
            hit = manager.get_computed_blocks(request, limit)[0]
            return manager.allocate_slots(request, num_new, num_hit, hit, **terms)

        if not self.allocate(allocate):
            self.seen["refused"] += 1
            return
        self.both(lambda manager: manager.record_prefix_cache_stats(request, num_hit))
        request.status, request.num_computed_tokens = RequestStatus.RUNNING, num_hit + num_new
        self.seen["hit" if num_hit else "miss"] += 1

    def advance(self):
        if not (request := self.having(RequestStatus.RUNNING)):
            return
        if request.num_computed_tokens == request.num_tokens:
            if request.num_tokens == MAX_MODEL_LEN:
                return
            request.append_output_token_ids(self.rng.randrange(2))
            self.both(lambda manager: manager.cache_blocks(request, request.num_computed_tokens))
        num_new = self.rng.randint(1, request.num_tokens - request.num_computed_tokens)
        num_drafts = self.rng.choice([0, 0, 2])
        if request.num_computed_tokens + num_new < request.num_tokens:
            num_drafts = 0
        num_slots = min(num_new + num_drafts, MAX_MODEL_LEN - request.num_computed_tokens)
        if self.allocate(lambda manager: manager.allocate_slots(request, num_slots)):
            request.num_computed_tokens += num_new
        self.same_blocks(lambda manager: manager.get_block_ids(request.request_id))
        self.both(lambda manager: manager.estimate_cached_tokens(request))

    def end(self):
        if not (request := self.having(RequestStatus.RUNNING)):
            return
        if self.rng.random() < 0.3:
            # Stock frees groups first to last, but deferred ones last to first. We have one order.
            groups = self.stock.get_blocks(request.request_id).blocks
            stock = [block for group in reversed(groups) for block in group]
            assert len(self.stock.pop_blocks_for_free(request)) == len(stock)
            self.deferred.append((stock, self.ours.pop_blocks_for_free(request)))
        else:
            self.both(lambda manager: manager.free(request))
        request.status = self.rng.choice([RequestStatus.PREEMPTED, RequestStatus.FINISHED_STOPPED])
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
        if block.ref_cnt == 0:
            # Stock leaves the blank block in its queue, behind cached ones. We reuse it first.
            self.stock.block_pool.touch([block])
            self.stock.block_pool.free_blocks([block])

    def reset(self):
        self.seen["reset"] += self.both(lambda manager: manager.reset_prefix_cache())

    def compare_figures(self):
        self.both(lambda manager: manager.block_pool.get_num_free_blocks())
        self.both(lambda manager: round(manager.usage, 9))
        self.both(lambda manager: manager.make_prefix_cache_stats())
        to_zero = self.ours.take_new_block_ids()
        assert to_zero == [self.twins[block] for block in self.stock.take_new_block_ids()]
        self.seen["zeroed"] += len(to_zero)
        self.ours.check_integrity()


LAYOUTS = {
    "one group": {"groups": [attention_group(4)], "hash_block_size": 4},
    "watermark": {"groups": [attention_group(4)], "hash_block_size": 4, "watermark": 0.2},
    "look-ahead": {"groups": [attention_group(4)], "hash_block_size": 4, "lookahead": 1},
    "no caching": {"groups": [attention_group(4)], "hash_block_size": 4, "enable_caching": False},
    "sharded": {"groups": [attention_group(2)], "hash_block_size": 4, "dcp_world_size": 2},
    "two sizes": {"groups": [attention_group(2), attention_group(4)], "hash_block_size": 2},
    "two precisions": {
        "groups": [attention_group(4), attention_group(4, torch.float16)],
        "hash_block_size": 4,
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_managers_answer_alike(layout):
    seen = Counter()
    for seed in range(40):
        print("seed", seed)
        pair = Pair(random.Random(seed), **LAYOUTS[layout])
        calls = [pair.admit, pair.advance, pair.end, pair.release, pair.evict, pair.reset]
        for call in pair.rng.choices(calls, weights=[20, 40, 20, 12, 3, 2], k=500):
            call()
            pair.compare_figures()
        seen += pair.seen
    assert min(seen["miss"], seen["refused"], seen["reset"]) > 0
    assert (seen["hit"] > 0) == (layout != "no caching")
    assert (seen["zeroed"] > 0) == (layout == "two precisions")
