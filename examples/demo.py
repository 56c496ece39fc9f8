"""`make demo`: a shared prefix hits the cache, two servers trade one budget of memory, and the
prefix comes back from host memory after the device has given it up."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

import httpx
import torch
from prometheus_client.parser import text_string_to_metric_families

from support.chat import HANDBOOK, MODEL, ask
from support.local_server import ServerError, vllm_serve

NAMES, POOL = ("ebb", "flood"), "demo"

QUESTIONS = (
    "What is on the island?",
    "How long is lost property kept?",
    "Where are the life jackets stored?",
)


def main() -> None:
    # So that `kill` stops the servers too, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not torch.cuda.is_available():
        os.environ["KVTIDE_CPU"] = "1"
    folder = Path(tempfile.mkdtemp(prefix="kvtide-demo-"))
    # A GPU's pages are 32 times the host's.
    budget = "96MiB" if os.environ.get("KVTIDE_CPU") == "1" else "1GiB"

    with ExitStack() as stack:
        clients = {name: stack.enter_context(serve(name, budget, folder)) for name in NAMES}
        first = clients[NAMES[0]]
        # Keeps one-off start-up work out of the first time shown.
        ask(first, "Be brief.", "Hello.")
        for question in QUESTIONS:
            show_answer(first, question)
        for name, client in clients.items():
            print(f"\nNow {name} is busy with new prompts, and the other is idle:", flush=True)
            fill_cache(name, client)
        print(f"\nThe handbook has left {NAMES[0]}'s device meanwhile, but its host has kept it:")
        show_answer(first, QUESTIONS[0])
        if not tokens_from_host(first):
            sys.exit("Nothing was loaded from the host, so the demo has failed.")
    print("\nThe servers have stopped.")


def show_answer(client: httpx.Client, question: str) -> None:
    before = tokens_from_host(client)
    reply = ask(client, HANDBOOK, question)
    print(f"\nQ: {question}\nA: {reply.text}")
    print(
        f"   {reply.cached_tokens} of {reply.prompt_tokens} prompt tokens cached, "
        f"{tokens_from_host(client) - before} of them loaded from the host, "
        f"first token after {reply.seconds_to_first_token * 1000:.0f} ms",
        flush=True,
    )


def tokens_from_host(client: httpx.Client) -> int:
    families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    samples = (sample for family in families for sample in family.samples)
    return int(sum(it.value for it in samples if it.name == "vllm:kvtide_host_hit_tokens_total"))


def serve(name: str, budget: str, folder: Path) -> AbstractContextManager[httpx.Client]:
    options = json.dumps({"name": name, "pool": POOL, "budget": budget, "host": "1GiB"})
    arguments = [MODEL, "--max-model-len", "320", "--enable-prompt-tokens-details"]
    arguments += ["--kv-cache-backend", "kvtide", "--kv-cache-backend-config", options]
    setting = "KVTIDE_CPU=1 " if os.environ.get("KVTIDE_CPU") == "1" else ""
    log = folder / f"{name}.log"
    print(f"$ {setting}vllm serve {shlex.join(arguments)}")
    print(f"Starting, which takes about a minute. The log is {log}", flush=True)
    return vllm_serve(arguments, log)


def fill_cache(name: str, client: httpx.Client) -> None:
    """Until the server's prefixes fill two thirds of the budget."""
    for edition in range(1000):
        body = {"prompt": f"Edition {edition}. {HANDBOOK}", "max_tokens": 1}
        client.post("/v1/completions", json=body).raise_for_status()
        shares = shares_of_the_budget()
        bars = (f"{it} {'#' * round(20 * shares[it]):.<20} {shares[it]:4.0%}" for it in NAMES)
        print("  ", "    ".join(bars), flush=True)
        if shares[name] >= 2 / 3:
            return


def shares_of_the_budget() -> dict[str, float]:
    command = [str(Path(sys.prefix, "bin", "kvtide")), "status", "--json"]
    status = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    ours = (engine for engine in status["engines"] if engine["pool"] == POOL)
    # Mapped memory would also count the empty blocks that an engine maps ahead.
    return {
        it["name"]: (it["cached_bytes"] + it["in_use_bytes"]) / it["budget_bytes"] for it in ours
    }


if __name__ == "__main__":
    try:
        main()
    except ServerError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. The servers have stopped.")
