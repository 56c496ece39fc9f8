"""`make test-long`: real servers on one folder, which are killed, restarted and retrained."""

import json
import os
import random
import signal
import threading
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from safetensors.torch import load_file, save_file

from support import tiny_models
from support.disk_users import bytes_taken
from support.elastic_server import metric
from support.local_server import ServerError, vllm_serve
from support.reference_model import ReferenceModel

MIB = 2**20
LENGTH = 401
MODELS = {"dense": tiny_models.save_dense, "hybrid": tiny_models.save_gated_delta_net}


class Deployment:
    def __init__(self, model, folder, size):
        self.model, self.folder, self.size = MODELS[model](folder / "model"), folder, size
        self._text = random.Random(0).choices(range(tiny_models.VOCABULARY), k=4000)
        self._starts = iter(range(len(self._text) - LENGTH))
        self.reference = ReferenceModel(str(self.model), self._text, tolerance=1e-4)

    def serve(self, name, flags=""):
        options = {"host": "16MiB", "disk": self.size, "disk_path": str(self.folder / "disk")}
        arguments = f"{self.model} --skip-tokenizer-init --enable-prompt-tokens-details {flags}"
        arguments += " --max-model-len 448 --num-gpu-blocks-override 96 --kv-cache-backend kvtide"
        arguments = [*arguments.split(), "--kv-cache-backend-config", json.dumps(options)]
        return vllm_serve(arguments, self.folder / name, variables={"VLLM_SERVER_DEV_MODE": "1"})

    def new_prompts(self, count):
        return [self.reference.prompt(next(self._starts), LENGTH) for _ in range(count)]

    def hit_rate(self, server, prompts):
        """Checks each answer against transformers'."""
        num_hit = 0
        for prompt in prompts:
            reply = complete(server, prompt)
            (choice,) = reply["choices"]
            logprobs = choice["logprobs"]["token_logprobs"]
            self.reference.assert_agrees(prompt, choice["token_ids"], logprobs)
            num_hit += (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        return num_hit / (LENGTH * len(prompts))

    def retrain(self):
        """Other weights, in the same file."""
        weights = load_file(file := self.model / "model.safetensors")
        for name, tensor in weights.items():
            if "v_proj" in name:
                tensor.mul_(-1.5)
        save_file(weights, self.folder / "new", {"format": "pt"})
        (self.folder / "new").replace(file)
        self.reference = ReferenceModel(str(self.model), self._text, tolerance=1e-4)

    @contextmanager
    def watching_its_size(self):
        sizes, ended = [0], threading.Event()

        def watch():
            while not ended.wait(0.05):
                sizes.append(bytes_taken(self.folder / "disk"))

        (thread := threading.Thread(target=watch)).start()
        try:
            yield sizes
        finally:
            ended.set()
            thread.join()


def complete(server, prompt):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 2, "logprobs": 0, "ignore_eos": True}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    return server.post("/v1/completions", json=body).raise_for_status().json()


def kill(server):
    """`kill -9`, of the server and all its processes."""
    port = str(server.base_url.port)
    (process,) = (child for child in psutil.Process().children() if port in child.cmdline())
    os.killpg(process.pid, signal.SIGKILL)


def let_it_write():
    time.sleep(10)


@pytest.mark.parametrize(("model", "size"), [("dense", 48 * MIB), ("hybrid", 8 * MIB)])
def test_the_disk_outlives_a_kill_is_shared_and_knows_the_weights(model, size, tmp_path):
    deployment = Deployment(model, tmp_path, size)
    earlier, shared = deployment.new_prompts(4), deployment.new_prompts(2)
    with ExitStack() as stack:
        sizes = stack.enter_context(deployment.watching_its_size())
        with deployment.serve("killed") as killed:
            assert deployment.hit_rate(killed, earlier) == 0
            let_it_write()
            kill(killed)

        first = stack.enter_context(deployment.serve("restarted", "--shutdown-timeout 15"))
        after_kill = deployment.hit_rate(first, earlier)
        assert after_kill >= 0.9
        assert metric(first, "kvtide_disk_hit_tokens_total") == round(after_kill * 4 * LENGTH)

        second = stack.enter_context(deployment.serve("second"))
        assert deployment.hit_rate(first, shared) == 0
        let_it_write()
        from_first = deployment.hit_rate(second, shared)
        assert from_first >= 0.9

        deployment.retrain()
        second.post("/collective_rpc", json={"method": "reload_weights"}).raise_for_status()
        assert deployment.hit_rate(second, earlier + shared) == 0

        servers = first, second
        # These would fill the disk several times, but a full one takes few that are never repeated.
        for server in servers * 40:
            complete(server, deployment.new_prompts(1)[0])
        assert not any(metric(one, "kvtide_disk_failed_jobs_total") for one in servers)
    assert size / 2 < max(sizes) <= size
    assert "kvtide writes its cache to the disk tier" in (tmp_path / "restarted").read_text()
    print(
        f"{model}: {after_kill:.1%} hit after the kill, and {from_first:.1%} on the second engine. "
        f"The folder took at most {max(sizes) / size:.1%} of its size."
    )


def test_each_worker_has_its_own_part_and_damage_costs_only_hits(tmp_path):
    deployment = Deployment("dense", tmp_path, 48 * MIB)
    prompts = deployment.new_prompts(3)
    with deployment.serve("log", "--tensor-parallel-size 2") as server:
        assert deployment.hit_rate(server, prompts) == 0
        let_it_write()
        server.post("/reset_prefix_cache").raise_for_status()
        assert deployment.hit_rate(server, prompts) >= 0.9

        largest = max((tmp_path / "disk").iterdir(), key=lambda file: file.stat().st_size)
        with largest.open("r+b") as file:
            for offset in range(MIB, 8 * MIB, MIB):
                os.pwrite(file.fileno(), b"damage", offset + 5000)
        server.post("/reset_prefix_cache").raise_for_status()
        assert 0 < deployment.hit_rate(server, prompts) < 0.9
    assert "That costs hits" in (tmp_path / "log").read_text()


def test_a_link_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "disk").symlink_to(tmp_path)
    with pytest.raises(ServerError), Deployment("dense", tmp_path, 8 * MIB).serve("log"):
        pass
    assert "kvtide cannot have a disk tier" in (tmp_path / "log").read_text()
