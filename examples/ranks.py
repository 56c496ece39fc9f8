"""The second part of `make demo`: each turn goes to the data-parallel rank that has its history."""

import os
import signal
import sys
import tempfile
from pathlib import Path

import torch

from support.local_server import ServerError
from support.ranks import FLAGS, SYSTEM_TOKENS, converse, counted, two_ranks

CONVERSATIONS, TURNS = 8, 4


def main() -> None:
    # So that `kill` stops the server too, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if torch.cuda.device_count() < 2:
        os.environ["KVTIDE_CPU"] = "1"
    folder = Path(tempfile.mkdtemp(prefix="kvtide-demo-"))
    print(f"\n$ vllm serve A_TINY_RANDOM_MODEL {FLAGS}")
    print(f"Starting, which takes a minute or two. The log is {folder / 'ranks.log'}", flush=True)
    with two_ranks(folder) as client:
        print(
            f"\nConversations of {TURNS} turns, after one system prompt of {SYSTEM_TOKENS} tokens:"
        )
        conversations = converse(client, CONVERSATIONS, TURNS, at_once=4)
        by_rank = counted(client, "request_success", "engine")
    for number, (history, hit) in enumerate(conversations, 1):
        print(f"   {number}: {hit:,} of {history:,} tokens of history hit")
    history, hit = map(sum, zip(*conversations, strict=True))
    print(f"In all {hit / history:.1%} of the history hit, with no router, header or session id.")
    print(f"Rank 0 served {by_rank['0']} requests, and rank 1 served {by_rank['1']}.")
    if hit < 0.97 * history or not (by_rank["0"] and by_rank["1"]):
        sys.exit("The turns did not follow their histories to both ranks, so the demo has failed.")


if __name__ == "__main__":
    try:
        main()
    except ServerError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. The server has stopped.")
