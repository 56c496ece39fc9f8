"""How long elastic memory takes to map and unmap the KV cache for one step of an 8B model.

The model has Llama 3.1 8B's shape: 32 layers, each with 8 KV heads of 128 in bfloat16. So a step of
8,192 tokens fills 1 GiB. The engine's thread waits for these calls. No vLLM is needed.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence

import torch

from kvtide._native import Reservation, page_size
from kvtide._sizes import format_size

NUM_LAYERS = 32
TOKEN_BYTES = 2 * 8 * 128 * 2
"""A token's key and value in one layer."""

Ranges = list[tuple[int, int]]


def milliseconds(call: Callable[[Ranges], object], batches: Sequence[Ranges]) -> float:
    start = time.perf_counter()
    outcomes = [call(ranges) for ranges in batches]
    elapsed = time.perf_counter() - start
    if False in outcomes:
        raise MemoryError("The device has no room for the step's KV cache.")
    return 1000 * elapsed


def measure(device: int | None, layer_bytes: int, batch_bytes: int, rounds: int) -> str:
    """Each call takes `batch_bytes` of every layer. The layers lie apart, as in a large pool."""
    stride = 4 * layer_bytes
    reservation = Reservation(NUM_LAYERS * stride, device)
    batches = [
        [(layer * stride + offset, batch_bytes) for layer in range(NUM_LAYERS)]
        for offset in range(0, layer_bytes, batch_bytes)
    ]
    maps, unmaps = [], []
    for _ in range(rounds):
        maps.append(milliseconds(reservation.map, batches))
        assert reservation.mapped_bytes == NUM_LAYERS * layer_bytes
        if device is not None:
            torch.cuda.synchronize(device)
        unmaps.append(milliseconds(reservation.unmap, batches))
    return "; ".join(
        f"{name} {statistics.median(times):6.1f} ms (slowest {max(times):.1f})"
        for name, times in (("map", maps), ("unmap", unmaps))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", action="store_true", help="time the host's pages, with no GPU")
    parser.add_argument("--tokens", type=int, default=8192, help="the tokens in a step")
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    if min(options.tokens, options.rounds) < 1:
        parser.error("--tokens and --rounds must be at least 1")
    if not (options.host or torch.cuda.is_available()):
        parser.exit(1, "This benchmark needs an NVIDIA GPU, or --host.\n")

    device = None if options.host else 0
    page = page_size(device)
    num_extents = -(-options.tokens * TOKEN_BYTES // page)
    layer_bytes = num_extents * page
    print(
        f"{'The host' if options.host else torch.cuda.get_device_name(device)}: "
        f"{options.tokens} tokens take {format_size(NUM_LAYERS * layer_bytes)}, in "
        f"{NUM_LAYERS * num_extents} pages of {format_size(page)}. Medians of {options.rounds}."
    )
    print("a call for each extent:", measure(device, layer_bytes, page, options.rounds))
    print("one call for the step: ", measure(device, layer_bytes, layer_bytes, options.rounds))


if __name__ == "__main__":
    main()
