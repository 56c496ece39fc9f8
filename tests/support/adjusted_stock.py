"""vLLM's manager, changed where kvtide differs on purpose. `test_differences.py` shows why."""

from functools import partial

from vllm.utils.math_utils import cdiv
from vllm.v1.core.kv_cache_utils import get_block_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager

from support.vllm_releases import IS_0_35


def adjust(manager):
    """Returns the set into which the pool now puts each block that it hands out."""
    pool, groups, taken = manager.block_pool, manager.coordinator.single_type_managers, set()
    states = [it for it in groups if isinstance(it, MambaManager) and it.prefix_caching]

    def record(stock, num_blocks):
        blocks = stock(num_blocks)
        taken.update(block.block_id for block in blocks)
        return blocks

    _wrap(pool, "get_new_blocks", record)
    _forget_what_is_evicted(pool, states)
    for group in groups:
        if isinstance(group, FullAttentionManager):
            _key_a_prompts_tail_once(group, manager.coordinator.enable_partial_hash_hits)
    for group in states:
        _key_a_state_only_as_it_is_written(group)
        if IS_0_35:
            _leave_scratch_under_a_checkpoint(group)
        else:
            _hold_only_the_latest_boundary(group)
    return taken


def _forget_what_is_evicted(pool, states):
    def evict(stock, ids):
        stock(ids)
        # Stock leaves an empty block in its queue behind cached ones, and still copies a held one.
        empty = [pool.blocks[block] for block in ids if not pool.blocks[block].ref_cnt]
        pool.touch(empty)
        pool.free_blocks(empty)
        for group in states:
            tails = group._partial_hit_reqs.items()
            group._partial_hit_reqs = {name: tail for name, tail in tails if tail[1].block_hash}

    def insert(stock, key, block, num_tokens):
        # Stock remembers a state's place in a conversation after the state has gone.
        is_state = key[-1] in [group.kv_cache_group_id for group in states]
        if is_state and not is_moving and not pool.cached_block_hash_to_block.get_one_block(key):
            for group in states:
                group._tips.pop(get_block_hash(key), None)
        stock(key, block, num_tokens)

    def move(stock, source, destination):
        is_moving.append(True)
        stock(source, destination)
        is_moving.clear()

    is_moving = []
    _wrap(pool, "evict_blocks", evict)
    _wrap(pool, "_insert_block_hash", insert)
    _wrap(pool, "move_block_hashes", move)


def _key_a_prompts_tail_once(group, partial_hash_hits):
    """Stock keys it at every step: after an eviction, on a hit's copy, where no lookup looks."""
    pool, reached, key_tail = group.block_pool, {}, group._cache_partial_tail_block

    def start_at_the_hit(stock, name, blocks, num_local, num_external):
        reached[name] = num_local
        stock(name, blocks, num_local, num_external)

    def cache(stock, request, num_tokens, **retention):
        name, unit = request.request_id, pool.hash_block_size
        tail = (request.num_prompt_tokens - max(pool.num_hash_lookahead_tokens, 1)) // unit * unit
        num_full = min(num_tokens, len(request.block_hashes) * unit) // group.block_size
        for block in group.req_to_blocks[name][group.num_cached_block.get(name, 0) : num_full]:
            # Filling the block would take the key off, until the next step put it back.
            if block.block_hash:
                pool.cached_block_hashes_by_block[block.block_id] = {block.block_hash}
                block.reset_hash()
        stock(request, num_tokens, **retention)
        if partial_hash_hits and reached.get(name, 0) < tail <= num_tokens:
            reached[name] = tail
            key_tail(request, num_tokens)

    def forget(stock, name):
        reached.pop(name, None)
        return stock(name)

    group._cache_partial_tail_block = lambda request, num_tokens: None
    _wrap(group, "add_local_computed_blocks", start_at_the_hit)
    _wrap(group, "cache_blocks", cache)
    _wrap(group, "pop_blocks_for_free", forget)


def _key_a_state_only_as_it_is_written(group):
    """Stock has a second way to key a state, which can undo the first, an eviction or a guard."""

    def guarded(stock, request, num_tokens, **retention):
        name = request.request_id
        if checkpoint := IS_0_35 and group._checkpoints.get(name):
            if not group.req_to_blocks[name][checkpoint[1]].block_hash:
                stock(request, num_tokens, **retention)
            del group._checkpoints[name]
        run_past = group._mid_block_states.get(name, ())
        is_right = cdiv(num_tokens, group.block_size) - 1 not in run_past
        if is_right and num_tokens > request.num_computed_tokens:
            stock(request, num_tokens, **retention)

    _wrap(group, "_cache_partial_tail_block", guarded)


def _leave_scratch_under_a_checkpoint(group):
    def as_if_last(stock, name, start, end, position, prefill_end):
        length = max(len(group.req_to_blocks[name]), cdiv(start, group.block_size))
        is_in_the_row = cdiv(end, group.block_size) - 2 < length
        return stock(name, start, end, position, 0 if is_in_the_row else prefill_end)

    _wrap(group, "_needs_internal_checkpoint", as_if_last)


def _hold_only_the_latest_boundary(group):
    """Stock goes on holding a state that a chunk has run far past, though it will never key it."""

    def choose(stock, name, *positions):
        if (column := stock(name, *positions)) is None:
            group._decode_resume_blocks.pop(name, None)
        return column

    _wrap(group, "_decode_resume_block_idx", choose)


def _wrap(owner, name, wrapper):
    setattr(owner, name, partial(wrapper, getattr(owner, name)))
