"""A small real model, a text to ask it about, and a client that times its first token."""

import json
import time
from dataclasses import dataclass

import httpx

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


@dataclass
class Reply:
    text: str
    prompt_tokens: int
    cached_tokens: int
    seconds_to_first_token: float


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
