"""How soon an idle `vllm serve` gives its cached memory to a neighbour, on the host backing."""

import json
import os
import random
import statistics
import time

from kvtide._native import Account, list_engines
from private_ledger import private_ledger
from support.chat import MODEL
from support.local_server import vllm_serve

MIB = 2**20
BUDGET, TAKEN, ROUNDS = 96 * MIB, 64 * MIB, 8


def seconds_to_take(num_bytes: int) -> float:
    neighbour = Account("cpu", "default", "neighbour", BUDGET)
    neighbour.set_quota(0, BUDGET, 0, 2**60)
    start = time.perf_counter()
    usage = (0, 0, num_bytes, num_bytes, True, False, False)
    while neighbour.poll(usage).max_charge < num_bytes or not neighbour.charge(num_bytes):
        time.sleep(0.001)
    seconds = time.perf_counter() - start
    neighbour.close()
    return seconds


def filled_bytes() -> int:
    """The ledger may still show the latest request as running."""
    (engine,), _ = list_engines()
    return int(engine["cached_bytes"] + engine["in_use_bytes"])


def main() -> None:
    os.environ["KVTIDE_CPU"] = "1"
    rng, times = random.Random(0), []
    flags = [MODEL, "--max-model-len", "256", "--kv-cache-backend", "kvtide"]
    flags += ["--kv-cache-backend-config", json.dumps({"budget": BUDGET})]
    with private_ledger() as folder, vllm_serve(flags, folder / "server.log") as client:
        for _ in range(ROUNDS):
            while filled_bytes() < 0.9 * BUDGET:
                body = {"prompt": rng.choices(range(1000), k=250), "max_tokens": 1}
                client.post("/v1/completions", json=body).raise_for_status()
            # Until it counts as idle, and then to a random point between two of its polls.
            time.sleep(1.5 + rng.random() / 10)
            times.append(1000 * seconds_to_take(TAKEN))
    print(
        f"An idle server gave {TAKEN // MIB} MiB in {statistics.median(times):.0f} ms "
        f"(the median of {ROUNDS}; the slowest took {max(times):.0f} ms)"
    )


if __name__ == "__main__":
    main()
