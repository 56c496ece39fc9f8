"""`make demo`: serve a small model through kvtide, and watch a shared prefix hit the cache."""

import json
import os
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import torch

from local_server import ServerError, vllm_serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

HANDBOOK = """\
Answer in one short sentence, using this handbook of the Greywater ferry.

The ferry crosses from North Quay to Heron Island. The crossing takes forty minutes. The first \
boat leaves North Quay at seven in the morning, and the last boat leaves the island at nine in \
the evening. In winter there is no boat on Sundays. A ticket costs six euros for an adult and \
three euros for a child. Tickets are sold at the blue kiosk beside the lighthouse, and on board. \
Bicycles travel free on the lower deck. Cars are not carried, as the island has no roads. Dogs \
are welcome if they stay on a lead. The cafe on the upper deck sells soup, coffee and apple cake. \
Life jackets are stored under every seat. In fog the ferry sounds its horn every two minutes, and \
in a storm it stays in the harbour. Lost property is kept for one month in the harbour office. \
The island has a bird reserve, a small museum and a sandy beach on its southern shore.
"""
QUESTIONS = (
    "What is on the island?",
    "How long is lost property kept?",
    "Where are the life jackets stored?",
)


@dataclass
class Reply:
    text: str
    prompt_tokens: int
    cached_tokens: int
    seconds_to_first_token: float


def main() -> None:
    # So that `kill` stops the server too, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not torch.cuda.is_available():
        os.environ["KVTIDE_CPU"] = "1"
    log = Path(tempfile.mkdtemp(prefix="kvtide-demo-"), "server.log")
    arguments = [MODEL, "--kv-cache-backend", "kvtide", "--enable-prompt-tokens-details"]
    setting = "KVTIDE_CPU=1 " if os.environ.get("KVTIDE_CPU") == "1" else ""
    print(f"$ {setting}vllm serve {' '.join(arguments)}")
    print(f"Starting, which takes about a minute. The log is {log}", flush=True)

    with vllm_serve(arguments, log) as client:
        lines = log.read_text(errors="replace").splitlines()
        print(*(line.rpartition("] ")[2] for line in lines if "is the KV cache backend" in line))
        # Keeps one-off start-up work out of the first time shown.
        ask(client, "Be brief.", "Hello.")
        for question in QUESTIONS:
            reply = ask(client, HANDBOOK, question)
            print(f"\nQ: {question}\nA: {reply.text}")
            print(
                f"   {reply.cached_tokens} of {reply.prompt_tokens} prompt tokens cached, "
                f"first token after {reply.seconds_to_first_token * 1000:.0f} ms",
                flush=True,
            )
    print("\nThe server has stopped.")


def ask(client: httpx.Client, system: str, question: str) -> Reply:
    request = {
        "messages": [{"role": "system", "content": system}, {"role": "user", "content": question}],
        "temperature": 0,
        "max_tokens": 32,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    start, events = time.perf_counter(), []
    with client.stream("POST", "/v1/chat/completions", json=request) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                events.append((time.perf_counter(), json.loads(line.removeprefix("data: "))))
    deltas = (choice["delta"] for _, event in events for choice in event["choices"])
    usage = events[-1][1]["usage"]
    return Reply(
        text="".join(delta.get("content") or "" for delta in deltas).strip(),
        prompt_tokens=usage["prompt_tokens"],
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0),
        # vLLM sends its first event when the first token is ready.
        seconds_to_first_token=events[0][0] - start,
    )


if __name__ == "__main__":
    try:
        main()
    except ServerError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. The server has stopped.")
