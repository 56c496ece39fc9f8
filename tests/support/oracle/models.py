"""Each kind of cache group, and small models made of them."""

from vllm.v1.core import single_type_kv_cache_manager as kinds

from support.bare_scheduler import attention_group, state_group


def window_group(block_size, window, **params):
    manager = kinds.SlidingWindowManager
    return attention_group(block_size, manager=manager, sliding_window=window, **params)


def draft_window_group(block_size, window, drafts, steps_in_flight=1):
    return attention_group(
        block_size,
        manager=kinds.DFlashSlidingWindowManager,
        sliding_window=window,
        num_speculative_tokens=drafts,
        num_lookahead_tokens=drafts,
        max_in_flight_steps=steps_in_flight,
    )


def chunked_group(block_size, chunk):
    manager = kinds.ChunkedLocalAttentionManager
    return attention_group(block_size, manager=manager, attention_chunk_size=chunk)


def prompt_and_window_group(block_size, window):
    return attention_group(block_size, manager=kinds.RSWAManager, rswa_window=window)


def sink_group(block_size):
    return attention_group(block_size, manager=kinds.SinkFullAttentionManager, sink_len=block_size)


def circular_group(size):
    return attention_group(size, manager=kinds.CircularBufferManager)


def cross_group(block_size):
    return attention_group(block_size, manager=kinds.CrossAttentionManager)


def hybrid(block_size, drafts=0, checkpoint_alignment=None, num_states=1):
    state = state_group(block_size, drafts, checkpoint_alignment)
    return [attention_group(block_size), *[state] * num_states]
