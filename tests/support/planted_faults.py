"""Faults for `kvtide verify` to find. Each is a `--worker-extension-cls`.

verify's worker shares a process with its scheduler, so an extension can spoil either. They patch
only kvtide's own code, and so stock stays right.
"""

import os
import signal
from collections import deque

import torch

from kvtide import _native
from kvtide.vllm import _patches
from kvtide.vllm._cache import remaps
from kvtide.vllm._cache.manager import CacheManager


def patch(owner, name):
    """The decorated function takes the original first, and then the original's arguments."""

    def install(function):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: function(original, *args, **kwargs))

    return install


class FreeBeforeRemap:
    """The scheduler frees a duplicate on time, but the worker gets its remap three steps late."""

    def init_worker_extension(self):
        late = deque([[], [], []])

        @patch(remaps, "to_apply")
        def _(to_apply, step):
            late.append(to_apply(step))
            return [it for it in late.popleft() if it[0] in step.scheduled_cached_reqs.req_ids]


class StateUnderWrongPosition:
    """A prefill stops one token short of a block's end, and the cache is told that it got there."""

    def spoiled_position(self, request, block):
        return (request.num_prompt_tokens - 1) // block * block

    def init_worker_extension(self):
        short = set()

        @patch(CacheManager, "split")
        def _(split, manager, request, start, num_offered):
            block = max(group.block_size for group in manager.layout.groups)
            stop = self.spoiled_position(request, block) - 1
            if start < stop <= start + num_offered:
                short.add(request.request_id)
                return stop - start
            return split(manager, request, start, num_offered)

        @patch(CacheManager, "allocate_slots")
        def _(allocate_slots, manager, request, num_new_tokens, *args, **kwargs):
            num_new_tokens += request.request_id in short
            short.discard(request.request_id)
            return allocate_slots(manager, request, num_new_tokens, *args, **kwargs)


class FirstStateUnderWrongPosition(StateUnderWrongPosition):
    """The same fault at the first block's end, where the retry of an aborted prefill resumes."""

    def spoiled_position(self, request, block):
        # Only the row's aborted prompt is spoiled: a moved split would cost the others their hits.
        return block if request.num_prompt_tokens == 4 * block + 2 else 0


class GatesSkipTheIndex:
    """In a mixed batch, a draft gets the gates at its place in the index, and not its token's."""

    def init_worker_extension(self):
        from vllm.forward_context import get_forward_context

        from kvtide.vllm._gdn.layer import ReplayingLayer

        @patch(ReplayingLayer, "_forward_core")
        def _(forward_core, layer, mixed_qkv, b, a, core_attn_out):
            batch = (get_forward_context().attn_metadata or {}).get(layer.prefix)
            if batch is not None and batch.num_spec_decodes and batch.num_prefills:
                index = batch.spec_token_indx.long()
                b, a = (gate.index_copy(0, index, gate[: len(index)]) for gate in (b, a))
            forward_core(layer, mixed_qkv, b, a, core_attn_out)


class LoadsThatCopyNothing:
    """The worker reports each load from the host, but has not made it."""

    def init_worker_extension(self):
        from kvtide.vllm._host.worker import HostWorker

        @patch(HostWorker, "start_load_kv")
        def _(start_load_kv, worker):
            worker._loads.link.copy = lambda sources, destinations: None
            start_load_kv(worker)


class ReadsTheWrongBlock:
    """The worker reads a job's first block from the disk in place of each of the others.

    To reorder the blocks would be no fault that shows, since attention sums over them all.
    """

    def init_worker_extension(self):
        from kvtide.vllm._disk.worker import DiskWorker

        @patch(DiskWorker, "start")
        def _(start, worker, orders):
            def spoil(job):
                is_read = job.operation == "read"
                return job._replace(keys=job.keys[:1] * len(job.keys)) if is_read else job

            start(worker, [(identity, spoil(job)) for identity, job in orders])


class CacheKeptThroughSleep:
    """The prefix cache is not reset for sleep, so a request hits blocks that are now zeros."""

    def init_worker_extension(self):
        CacheManager.reset_prefix_cache = lambda *_: True


class NothingHappens:
    """Every answer is right, but no request hits, no block is merged and no limit takes hold."""

    def init_worker_extension(self):
        CacheManager.get_computed_blocks = lambda it, *_, **__: (it.empty_kv_cache_blocks, 0, 0)
        CacheManager.send_remaps_with = lambda *_: None
        _native.set_limit = lambda *_: None


class DiesOnAHit:
    def init_worker_extension(self):
        def execute_model(stock, step):
            if any(it.num_computed_tokens for it in step.scheduled_new_reqs):
                os.kill(os.getpid(), signal.SIGKILL)
            return stock(step)

        _patches.wrap(self, "execute_model", execute_model)


class Bfloat16:
    """No fault. It lets the CPU's attention take bfloat16, which is safe with no Triton layer."""

    def init_worker_extension(self):
        from kvtide.vllm._cpu.attention import TorchAttentionBackend

        TorchAttentionBackend.supported_dtypes = [torch.bfloat16]
        # With AMX, vLLM would multiply bfloat16 in a kernel that its CUDA wheel lacks.
        torch.cpu._is_amx_tile_supported = lambda: False


class FreeBeforeRemapInBfloat16:
    def init_worker_extension(self):
        Bfloat16.init_worker_extension(self)
        FreeBeforeRemap.init_worker_extension(self)
