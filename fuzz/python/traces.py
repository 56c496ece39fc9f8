"""A trace is refused with a reason, or else it replays, and every token is accounted for."""

import gzip
import io
import json

import atheris
from mutations import damaged, edited, fuzz, require_explained

with atheris.instrument_imports(include=["kvtide"]):
    from kvtide.replay._geometry import Geometry
    from kvtide.replay._model import CHUNKED, FULL, STATE, WINDOW, Model
    from kvtide.replay._pools import PoolSize
    from kvtide.replay._prompts import hash_prompts
    from kvtide.replay._reader import Settings
    from kvtide.replay._recording import Origin, format_header, format_row
    from kvtide.replay._requests import Span
    from kvtide.replay._sweep import Node, Tiers, sweep
    from kvtide.replay._trace import Loader

WORDS = ["timestamp", "input_length", "output_length", "hash_ids", "prompt", "2025-01-01T00:00Z"]
WORDS += ["session_id", "delay", "cache_salt", "model", "output_token_ids", "requests", "body"]
WORDS += ["response", "choices", "status", "error", "output_tokens", "messages", "custom_id"]
WORDS += [
    "input",
    "previous_response_id",
    "startTime",
    "01/02/2026 10:00",
    "schema",
    "dynamo.",
    "event",
]
WORDS += ["input_sequence_hashes", "trace_block_size", "event_type", "step_ms", "reset", "adapter"]


def row(source, unit, has_tokens):
    ids = [source.ConsumeIntInRange(0, 2) for _ in range(source.ConsumeIntInRange(1, 12))]
    length = len(ids) * unit - source.ConsumeIntInRange(0, unit - 1)
    fields = {"prompt": ids} if has_tokens else {"input_length": length, "hash_ids": ids}
    fields["timestamp"] = source.ConsumeIntInRange(0, 9)
    fields["output_length"] = source.ConsumeIntInRange(0, 4 * unit)
    fields["output_token_ids"] = ids[: source.ConsumeIntInRange(0, 12)]
    fields["session_id"] = source.PickValueInList([None, None, "a", "b"])
    return edited(source, fields, WORDS) if source.ConsumeIntInRange(0, 7) == 7 else fields


def recording(source, shape):
    """A header, at times with other settings, and rows that overlap in time."""
    header = json.loads(format_header(shape.layout(9, "adaptive"), 0, shape.step_tokens, Origin()))
    for part in (header, header["layout"], header["layout"]["groups"][0]):
        if source.ConsumeIntInRange(0, 3) == 3:
            part |= edited(source, {}, list(part))
    rows, size = [header], shape.hash_size
    for _ in range(source.ConsumeIntInRange(0, 10)):
        span = Span(*sorted(source.ConsumeIntInRange(0, 9) for _ in Span._fields))
        length, num_output = (source.ConsumeIntInRange(least, 6 * size) for least in (1, 0))
        ids = [str(source.ConsumeIntInRange(0, 1)) for _ in range((length + num_output) // size)]
        rows.append(json.loads(format_row(span, length, num_output, 0, ids, None)))
        if source.ConsumeIntInRange(0, 7) == 7:
            rows.append({"reset": span.end})
    return rows


def saved(source, unit, shape, is_recording):
    has_tokens = source.ConsumeBool()
    if is_recording:
        rows = recording(source, shape)
    else:
        rows = [row(source, unit, has_tokens) for _ in range(source.ConsumeIntInRange(0, 10))]
    text = json.dumps(rows) if source.ConsumeBool() else "\n".join(map(json.dumps, rows))
    data = damaged(source, text.encode(source.PickValueInList(["utf-8", "utf-8-sig", "utf-16"])))
    return damaged(source, gzip.compress(data, mtime=0)) if source.ConsumeBool() else data


def geometry(source, unit):
    layers = {kind: source.ConsumeIntInRange(0, 3) for kind in (CHUNKED, FULL, WINDOW, STATE)}
    reach = source.ConsumeIntInRange(1, 4 * unit)
    layers = {kind: count for kind, count in layers.items() if count}
    if not layers.keys() - {STATE}:
        layers[FULL] = 1
    model = Model(layers, values_per_token=1, window=reach, chunk=reach, state_bytes=1)
    return Geometry.of(model, source.ConsumeIntInRange(-(-unit // 4), 3 * unit), 2)


def check(source):
    unit = source.PickValueInList([1, 4, 512, 4000])
    shape, num_blocks = geometry(source, unit), source.ConsumeIntInRange(2, 100)
    num_host_blocks = source.PickValueInList([0, 0, 2, 50])
    concurrency = source.PickValueInList([None, None, 1, 2, 8])
    file = io.BufferedReader(io.BytesIO(saved(source, unit, shape, concurrency is None)))
    loader = Loader(Settings(unit, shape.hash_size, concurrency=concurrency), lambda _: None)
    try:
        loader.read(file, "trace")
        trace = loader.finish("trace")
        shape = trace.recorded.geometry if trace.recorded else shape
        prompts = hash_prompts(trace, shape)
    except ValueError as error:
        require_explained(error)
        return
    num_disk_blocks = num_host_blocks and source.PickValueInList([0, 5, 500])
    sizes = Tiers(
        *(PoolSize(size, 0, None) for size in (num_blocks, num_host_blocks, num_disk_blocks))
    )
    node = Node(source.PickValueInList([1, 1, 3]))
    try:
        result = sweep(prompts, shape, [sizes], lambda _: None, node)
    except ValueError as error:
        # An edited header can describe an engine that could not serve its requests.
        if not trace.recorded:
            raise
        require_explained(error)
        return
    (pool,) = result.pools
    for run in (pool.lru, pool.adaptive):
        assert min(run.missed_tokens.values()) >= 0
        assert run.hit_tokens + sum(run.missed_tokens.values()) == trace.num_tokens
        assert pool.optimum_hit_rate is None or run.hit_rate <= pool.optimum_hit_rate


if __name__ == "__main__":
    fuzz(check)
