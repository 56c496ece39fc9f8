"""A real `vllm serve` with elastic memory, as its client, its ledgers and the kernel see it."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest.mock import patch

from prometheus_client.parser import text_string_to_metric_families

from kvtide._native import list_engines


def eventually(is_true, seconds=30):
    deadline = time.monotonic() + seconds
    while not is_true():
        assert time.monotonic() < deadline, list_engines()
        time.sleep(0.02)


def kvtide(*arguments):
    command = [Path(sys.prefix, "bin", "kvtide"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def samples(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def metric(client, name):
    """Summed over its labels."""
    values = [sample.value for sample in samples(client) if sample.name == f"vllm:{name}"]
    assert values, name
    return sum(values)


def using(ledger):
    return patch.dict(os.environ, KVTIDE_LEDGER_DIR=str(ledger))


class Server:
    def __init__(self, name, client, reference, prompt_length, batch_size, ledgers=None):
        """`name` is the engine's. Further data-parallel ranks have a number after it."""
        self.name, self.client, self.reference = name, client, reference
        self.ledgers = ledgers or [Path(os.environ["KVTIDE_LEDGER_DIR"])]
        self._prompt_length, self._batch_size, self._starts = prompt_length, batch_size, count()
        self._memories = [_kv_memory(row["pid"]) for row in self.rows()]

    def rows(self):
        """One for each worker."""
        rows = []
        for ledger in self.ledgers:
            with using(ledger):
                rows += list_engines()[0]
        return [row for row in rows if row["name"].partition("-")[0] == self.name]

    def of_each(self, key):
        return [row[key] for row in self.rows()]

    def total(self, key):
        return sum(self.of_each(key))

    @property
    def resident_bytes_of_each(self):
        """By the operating system's count."""
        return [memory.stat().st_blocks * 512 for memory in self._memories]

    @property
    def resident_bytes(self):
        return sum(self.resident_bytes_of_each)

    def new_prompt(self):
        return self.reference.prompt(next(self._starts), self._prompt_length)

    def complete(self, *prompts, num_tokens=4, headers=None):
        """Checks the first answer and the last, and returns the cached tokens."""
        options = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        options |= {"max_tokens": num_tokens, "return_tokens_as_token_ids": True}
        body = {"prompt": prompts, **options}
        reply = self.client.post("/v1/completions", json=body, headers=headers)
        reply = reply.raise_for_status().json()
        for index in {0, len(prompts) - 1}:
            choice = reply["choices"][index]
            logprobs = choice["logprobs"]["token_logprobs"]
            self.reference.assert_agrees(prompts[index], choice["token_ids"], logprobs)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def fill(self, num_bytes):
        """Returns the last prompt."""
        for _ in range(20):
            self.complete(*(prompts := [self.new_prompt() for _ in range(self._batch_size)]))
            # The ledger lags by one report.
            eventually(lambda: not self.total("in_use_bytes"))
            if self.total("cached_bytes") >= num_bytes:
                return prompts[-1]
        raise AssertionError(f"{self.name} did not grow: {self.rows()}")


def _kv_memory(pid):
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "memfd:kvtide" in str(descriptor.readlink()):
                return descriptor
    raise AssertionError(f"process {pid} has an account, and no KV memory")
