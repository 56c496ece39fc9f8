"""An adaptive engine's estimates of LRU's hit rate, beside runs of LRU itself at each scale."""

import argparse
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from kvtide._sizes import format_tokens
from kvtide.replay._engine import Engine
from kvtide.replay._geometry import Geometry
from kvtide.replay._model import FULL, STATE, Model
from kvtide.replay._prompts import TracePrompt, hash_prompts
from kvtide.replay._synthetic import synthetic_trace
from kvtide.replay._trace import load_trace

POOL_TOKENS = (500_000, 1_000_000, 3_000_000)
CONCURRENCIES = (1, 8)
MODELS = {
    "dense, blocks of 512": Geometry.dense(512),
    "dense, blocks of 64": Geometry.dense(64),
    "hybrid, blocks of 512": Geometry.of(Model({FULL: 1, STATE: 3}, 1, state_bytes=1), 512, 2),
}


def compare(prompts: Sequence[TracePrompt], geometry: Geometry, num_blocks: int) -> list[str]:
    """For each scale, the estimate and LRU's own hit rate, in percent."""
    total = sum(it.length for it in prompts) / 100
    engine = Engine(geometry, num_blocks, "adaptive")
    engine._core.enable_lru_estimates()
    engine.serve(prompts, lambda _: None)
    cells = []
    for scale, estimate in engine._core.lru_hit_tokens.items():
        hits = Engine(geometry, scale * num_blocks, "lru").serve(prompts, lambda _: None)
        cells.append(f"{scale}x {estimate / total:5.2f} and {sum(hits) / total:5.2f}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?", type=Path, help="by default, a synthetic workload")
    path = parser.parse_args().trace
    for concurrency, (name, geometry) in product(CONCURRENCIES, MODELS.items()):
        try:
            trace = (
                load_trace(path, concurrency=concurrency)
                if path
                else synthetic_trace(concurrency=concurrency)
            )
        except (ValueError, OSError) as error:
            parser.exit(2, f"{error}\n")
        prompts = hash_prompts(trace, geometry)
        for num_tokens in POOL_TOKENS:
            cells = compare(prompts, geometry, geometry.blocks_for(num_tokens))
            label = f"{name}, {format_tokens(num_tokens)} tokens, {concurrency} at once"
            print(f"{label:<48}", *cells, sep="   ", flush=True)


if __name__ == "__main__":
    main()
