"""The traffic that brings about each row's event.

A scenario returns its evidence, or raises `UnprovenError`. Every answer that it asks for is
compared with stock's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

from kvtide import _native
from kvtide._sizes import cdiv, format_size
from kvtide.verify import _probes

if TYPE_CHECKING:
    from kvtide.verify._engine import Engine
    from kvtide.verify._messages import Answer

# An event that depends on what the model answers gets this many tries.
_ATTEMPTS = 4
_MOST_ROUNDS = 200
_LONGEST_PROMPT = 8192


class UnprovenError(Exception):
    """The row's event did not happen, so its answers say nothing of it."""


def cold(engine: Engine) -> str:
    block = engine.block_size
    prompts = [engine.prompt(length) for length in (5, block - 3, 2 * block + 5)]
    answers = engine.generate(prompts, 8)
    if num_cached := sum(it.num_cached_tokens for it in answers):
        raise UnprovenError(f"new prompts hit {num_cached} tokens")
    return f"{sum(map(len, prompts))} prompt tokens, none cached"


def hit(engine: Engine) -> str:
    """Hits on what a prefill cached, and on what decoding did.

    Few tokens follow each hit, so that a wrong recurrent state has no time to fade.
    """
    block = engine.block_size
    prompts = [engine.prompt(2 * block + 6), engine.prompt(2 * block - 2)]
    first, second = engine.generate(prompts, 6)
    forks = [first.prompt, first.prompt + engine.prompt(3)]
    next_turn = second.prompt + second.tokens + engine.prompt(2)
    hits = [it.num_cached_tokens for it in engine.generate([*forks, next_turn], 4)]
    evidence = "a repeat, a fork and a next turn hit {}, {} and {} tokens".format(*hits)
    if not all(hits):
        raise UnprovenError(evidence)
    return evidence


def checkpoint(engine: Engine) -> str:
    """Hits on each kind of checkpoint that stock lacks, as far as the context has room for it."""
    core, block = engine.scheduler.kv_cache_manager.core, engine.block_size
    spacing = core.checkpoint_spacing
    hits: dict[str, int] = {}

    def branch(kind: str, tokens: list[int], position: int) -> None:
        # A drafter's hashes cover a few tokens past their blocks.
        shared = tokens[: position + engine.num_drafts]
        (answer,) = engine.generate([shared + engine.prompt(2)], 4)
        hits[kind] = answer.num_cached_tokens
        if hits[kind] < position:
            raise UnprovenError(f"{kind} hit {hits[kind]} tokens, and not {position}")

    def fits(num_tokens: int) -> bool:
        return num_tokens + 2 * engine.num_drafts + 2 <= engine.max_model_len

    with engine.chunks_of(block):
        num_computed = engine.abort_once_computed(prompt := engine.prompt(4 * block + 2), block)
    branch("a retry", prompt, num_computed - num_computed % block)

    (turn,) = engine.generate([engine.prompt(3 * block - 2)], 6 + engine.num_drafts)
    branch("a next turn", turn.prompt + turn.tokens, 3 * block)

    if fits(length := spacing + 2 * block + 6):
        with engine.chunks_of(spacing):
            engine.generate([prompt := engine.prompt(length)], 1)
        branch("a fork", prompt, spacing)

    before_tail = max(cdiv(core.min_tokens_before_tail, block), 3) * block
    if fits(length := before_tail + block + 2):
        engine.generate([prompt := engine.prompt(length + engine.num_drafts)], 1)
        branch("an edit", prompt, before_tail)
    return ", ".join(f"{kind} hit {num_tokens}" for kind, num_tokens in hits.items())


def preemption(engine: Engine) -> str:
    """Requests decode towards a block's end while the pool is full, so vLLM has to preempt."""
    preempted: set[str] = set()
    # Prompts end this far before a block's end, so that none crosses it before all are decoding,
    # even with steps in flight and every draft accepted.
    margin = 4 + 3 * engine.num_drafts
    length = engine.block_size * (2 + margin // engine.block_size) - margin
    for _ in range(_ATTEMPTS):
        answers = [engine.add(engine.prompt(length), 2 * margin + 4) for _ in range(3)]
        while not all(it.tokens for it in answers[:2]):
            engine.step()
        with engine.watching(lambda step: preempted.update(step.preempted_req_ids or ())):
            with engine.holding_blocks() as fill_pool:
                while engine.scheduler.running and not any(it.is_finished for it in answers):
                    # With a host tier, a cached block can be taken only once it has been stored.
                    if not preempted:
                        fill_pool()
                    engine.step()
            engine.finish()
        if preempted:
            return f"{len(preempted)} of {len(answers)} requests preempted, and resumed"
    raise UnprovenError("no request was preempted in a full pool")


def dedup(engine: Engine) -> str:
    """Repeats of a prompt decode, while other requests write over each block that is freed.

    A hit never covers a prompt's last token. So with a prompt of one whole block, each repeat
    computes a copy of it.
    """
    manager, block = engine.scheduler.kv_cache_manager, engine.block_size
    before = manager.num_merged_blocks
    earlier: dict[str, Sequence[list[int]]] = {}
    duplicates: dict[int, str] = {}
    overwritten: set[int] = set()

    def observe(_step: Any) -> None:
        tables, in_use = engine.block_tables(), engine.blocks_in_use()
        overwritten.update(it for it, name in duplicates.items() if name in tables and it in in_use)
        for name in tables.keys() & earlier.keys():
            for old_blocks, new_blocks in zip(earlier[name], tables[name], strict=True):
                pairs = zip(old_blocks, new_blocks, strict=False)
                duplicates.update({old: name for old, new in pairs if old and new and old != new})
        earlier.clear()
        earlier.update(tables)

    for _ in range(_ATTEMPTS):
        prompt = engine.prompt(block)
        repeats = [engine.add(prompt, 10 * (1 + engine.num_drafts)) for _ in range(3)]
        with engine.watching(observe):
            while not all(it.is_finished for it in repeats):
                if not engine.scheduler.waiting:
                    engine.add(engine.prompt(block + 2), 1)
                engine.step()
        engine.finish()
        if (num_merged := manager.num_merged_blocks - before) and overwritten:
            return f"{num_merged} blocks merged, {len(overwritten)} of them reused meanwhile"
    raise UnprovenError(f"{num_merged} blocks were merged, and {len(overwritten)} reused")


def host(engine: Engine) -> str:
    """A prompt and an answer come back from the host, once others have overwritten their blocks."""
    tier = engine.scheduler.kv_cache_manager.host
    return _come_back(engine, "host", tier.core.reset_device, lambda: tier.num_hit_tokens)


def disk(engine: Engine) -> str:
    """They come back from the disk, once the host's memory has been overwritten too.

    The reset also has the workers checksum their weights again, which must give the same identity.
    """
    manager = engine.scheduler.kv_cache_manager
    if manager.identity.of(None) is None:
        raise UnprovenError("kvtide could not identify the weights")
    tier = manager.host.disk

    def forget() -> None:
        tier.core.flush()
        engine.settle()
        if not engine.scheduler.reset_prefix_cache(reset_connector=True):
            raise UnprovenError("the cache could not be reset")
        engine.ask_workers(_probes.overwrite_host_tier)

    return _come_back(engine, "disk", forget, lambda: tier.core.stats.num_hit_tokens)


def _come_back(
    engine: Engine, tier: str, forget: Callable[[], None], num_hit_tokens: Callable[[], int]
) -> str:
    """Serves two prompts, leaves their blocks in one tier alone with `forget`, and hits them."""
    block = engine.block_size
    stale: set[int] = set()
    with engine.watching(lambda _: stale.update(engine.blocks_in_use())):
        prompts = [engine.prompt(2 * block + 6), engine.prompt(2 * block - 2)]
        first, second = engine.generate(prompts, 6)
    engine.settle()
    forget()
    with engine.watching(lambda _: stale.difference_update(engine.blocks_in_use())):
        for _ in range(_ATTEMPTS):
            if stale:
                engine.generate([engine.prompt(len(it)) for it in prompts], 6)

    def note_loads(step: Any) -> None:
        # Beside a user's connector, the tier's metadata comes first.
        metadata = step.kv_connector_metadata
        loaded.update(getattr(metadata, "metadata", [metadata])[0].load_gpu_blocks)

    loaded: set[int] = set()
    next_turn = second.prompt + second.tokens + engine.prompt(2)
    with engine.watching(note_loads):
        hits = [it.num_cached_tokens for it in engine.generate([first.prompt, next_turn], 4)]
    evidence = "a repeat and a next turn hit {} and {} tokens, ".format(*hits)
    evidence += f"{num_hit_tokens()} of them from the {tier}"
    if not all(hits) or num_hit_tokens() < sum(hits):
        raise UnprovenError(evidence)
    if loaded <= stale:
        raise UnprovenError("every load went to a block that may still have had its contents")
    return evidence


def elastic(engine: Engine) -> str:
    """The cache outgrows its least limit, is held to it as requests decode, and grows again."""
    records, _ = _native.list_engines()
    min_bytes = max(max(it["min_bytes"], it["longest_request_bytes"]) for it in records)
    peak = _outgrow(engine, min_bytes)

    for record in records:
        _native.set_limit(record["seat"], record["min_bytes"])
    for _ in range(_MOST_ROUNDS):
        engine.generate([engine.prompt(engine.block_size - 2)], 6)
        if (low := _mapped_bytes(engine)) <= min_bytes:
            break
    else:
        raise UnprovenError(f"{format_size(low)} stayed mapped, over {format_size(min_bytes)}")

    for record in records:
        _native.set_limit(record["seat"], None)
    sizes = map(format_size, (peak, low, _outgrow(engine, low)))
    return "mapped {}, gave back to {}, grew to {}".format(*sizes)


def _outgrow(engine: Engine, num_bytes: int) -> int:
    """Serves until requests have used more blocks than fit in `num_bytes`. Returns what is mapped.

    Mapping alone would not do, since an engine maps ahead of use.
    """
    # Not at the top: the command's own process reads this module, and does not import vLLM.
    from kvtide.vllm._compat import releases

    config = engine.scheduler.kv_cache_config
    block_bytes = releases.pool_bytes(config) // config.num_blocks
    length = min(engine.max_model_len * 2 // 3, _LONGEST_PROMPT)
    used: set[int] = set()
    with engine.watching(lambda _: used.update(engine.blocks_in_use())):
        for _ in range(_MOST_ROUNDS):
            engine.generate([engine.prompt(length) for _ in range(3)], 4)
            if min(len(used) * block_bytes, mapped := _mapped_bytes(engine)) > num_bytes:
                return mapped
    raise UnprovenError(f"the cache did not grow past {format_size(num_bytes)}")


def _mapped_bytes(engine: Engine) -> int:
    return int(max(engine.ask_workers(_probes.mapped_bytes)))


def sleep(engine: Engine) -> str:
    """The idle engine goes to sleep, and a repeat of its last prompt wakes it. This happens twice.

    A hit after waking is right only if a host tier has kept the blocks.
    """
    prompt = engine.prompt(2 * engine.block_size + 5)
    engine.generate([prompt], 4)
    for _ in range(2):
        before = _room_taken()
        for _ in range(_ATTEMPTS):
            engine.idle(0.15)
        if num_bytes := _mapped_bytes(engine):
            raise UnprovenError(f"the idle engine kept {format_size(num_bytes)} mapped")
        lent = before - _room_taken()
        engine.generate([prompt, engine.prompt(5)], 4)
    seconds = max(it["wake_seconds"] for it in _native.list_engines()[0])
    return f"slept twice, gave up {format_size(lent)}, woke in {seconds:.2f} s"


def _room_taken() -> int:
    """The most that any worker has of its device, by the ledger's count."""
    return int(max(it["mapped_bytes"] + it["overhead_bytes"] for it in _native.list_engines()[0]))


def gdn(engine: Engine) -> str:
    """kvtide's kernels verify drafts alone and beside prefills, and across the end of a block.

    A batch of drafts alone is the one that replays a CUDA graph and has the gated norm fused.
    """
    before = engine.ask_workers(_probes.records_checksum)
    if None in before:
        raise UnprovenError("the workers do not use kvtide's kernels")
    num_alone = num_interleaved = 0

    def observe(step: Any) -> None:
        nonlocal num_alone, num_interleaved
        num_alone += 0 < len(step.scheduled_spec_decode_tokens) == len(step.num_scheduled_tokens)
        prefills = {it.req_id for it in step.scheduled_new_reqs}
        is_prefill = [name in prefills for name in engine.batch_order(step)]
        num_interleaved += is_prefill != sorted(is_prefill)

    for _ in range(_ATTEMPTS):
        with engine.watching(observe):
            answers = _draft_beside_prefills(engine)
        # The next turns read the states that the kernels saved at the block's end.
        engine.generate([it.prompt + it.tokens + engine.prompt(2) for it in answers], 2)
        accepted = engine.counter("spec_decode_num_accepted_tokens")
        rejected = engine.counter("spec_decode_num_draft_tokens") - accepted
        evidence = (
            f"{accepted} drafts accepted, {rejected} rejected, "
            f"in {num_alone} uniform and {num_interleaved} interleaved batches"
        )
        if accepted and rejected and num_alone and num_interleaved:
            after = engine.ask_workers(_probes.records_checksum)
            if any(old == new for old, new in zip(before, after, strict=True)):
                raise UnprovenError("kvtide's kernels recorded no draft")
            return evidence
    raise UnprovenError(evidence)


def _draft_beside_prefills(engine: Engine) -> list[Answer]:
    """Two requests decode, and a short prefill joins two steps in three.

    The kernels' token index is the identity unless a prefill precedes a decode. vLLM orders a batch
    so only if the decode has no drafts, and the prefill is as long as a decode with all of them.
    """
    length, width = max(engine.block_size - 6, 10), 1 + engine.num_drafts
    # A prompt that repeats itself gives an n-gram drafter something to propose.
    prompts = [(engine.prompt(5) * length)[:length], engine.prompt(length)]
    answers = [engine.add(prompt, 6 + 3 * width) for prompt in prompts]
    batches = cycle(("mixed", "uniform", "interleaved"))
    while not all(it.is_finished for it in answers):
        batch = next(batches)
        if batch == "interleaved" and engine.scheduler.running:
            # vLLM does the same to a request when a step's token budget runs short.
            engine.scheduler.running[0].spec_token_ids = []
        if batch != "uniform" and not engine.scheduler.waiting:
            engine.add(engine.prompt(width), 1)
        engine.step()
    return answers
