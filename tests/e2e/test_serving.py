"""A real `vllm serve --kv-cache-backend kvtide`, in the smallest pool that it accepts."""

import json
import re
import subprocess
from functools import partial
from pathlib import Path

import openai
import pytest

from support.chat import MODEL, ask
from support.elastic_server import eventually, kvtide, metric, samples
from support.local_server import ServerError, vllm_serve

MAX_LENGTH = 128
SMALLEST_POOL = MAX_LENGTH // 16 + 1


def serve(num_blocks, log, config):
    flags = f"""{MODEL} --kv-cache-backend kvtide --enable-prompt-tokens-details
        --max-model-len {MAX_LENGTH} --num-gpu-blocks-override {num_blocks}"""
    return vllm_serve(flags.split(), log, config.getoption("--environment"))


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log"


@pytest.fixture(scope="module")
def server(log, pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_SERVER_DEV_MODE", "1")  # For /sleep.
        with serve(SMALLEST_POOL, log, pytestconfig) as client:
            yield client


@pytest.fixture
def complete(server, reference):
    """Sends prompts as one batch, checks the answers, and returns the cached tokens."""

    def complete(*prompts, num_tokens):
        options = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        body = {"prompt": prompts, "max_tokens": num_tokens, **options}
        reply = server.post("/v1/completions", json=body).raise_for_status().json()
        for prompt, choice in zip(prompts, reply["choices"], strict=True):
            tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
            assert len(tokens) == num_tokens
            reference.assert_agrees(prompt, tokens, logprobs)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    return complete


def test_one_log_line_says_that_the_backend_is_on(server, log):
    (line,) = (line for line in log.read_text().splitlines() if "KV cache backend" in line)
    assert f"{SMALLEST_POOL} blocks of 16 tokens, prefix caching on" in line
    assert (
        "scheduler AsyncScheduler, options "
        '{"eviction": "adaptive", "dedup": true, "memory": "auto", "gdn": "auto", '
        '"allow_untested_vllm": false, "admission": "adaptive", "placement": "adaptive", '
        '"max_wait_s": "auto"}' in line
    )


def test_status_says_what_is_on_before_any_request(server):
    assert "On: prefix_caching, adaptive_eviction" in kvtide("status", str(server.base_url))


def test_tokens_are_right_cold_and_after_a_hit(server, complete, reference):
    counters = ("prefix_cache_queries_total", "prefix_cache_hits_total")
    before = [metric(server, name) for name in counters]
    prompt = reference.prompt(0, 50)
    assert complete(prompt, num_tokens=12) == 0
    assert complete(prompt, num_tokens=12) == 48
    assert complete(prompt[:40] + reference.prompt(100, 10), num_tokens=12) == 32
    assert [metric(server, name) for name in counters] == [before[0] + 150, before[1] + 80]


def test_workers_in_a_server_follow_the_remaps(server, complete, reference):
    """Three answers of four blocks each, in a pool of eight, with steps in flight."""
    complete(*[reference.prompt(70, 12)] * 3, num_tokens=44)
    eventually(lambda: metric(server, "kvtide_merged_blocks_total"))


def test_no_hash_outlives_sleep(server, complete, reference):
    prompt = reference.prompt(9, 50)
    assert [complete(prompt, num_tokens=2) for _ in range(2)] == [0, 48]
    server.post("/sleep").raise_for_status()
    server.post("/wake_up").raise_for_status()
    assert [complete(prompt, num_tokens=2) for _ in range(2)] == [0, 48]


def test_the_next_turn_hits_the_last_ones_answer(complete, reference):
    prompt = reference.prompt(5, 20)
    complete(prompt, num_tokens=14)
    answer, _ = reference.greedy(prompt, 14)
    assert complete(prompt + answer + reference.prompt(100, 5), num_tokens=4) == 32


def test_tokens_are_right_after_preemption(server, complete, reference):
    before = metric(server, "num_preemptions_total")
    # Each starts in three of the eight blocks, and ends in five.
    complete(reference.prompt(10, 44), reference.prompt(60, 44), num_tokens=32)
    assert metric(server, "num_preemptions_total") > before


def test_the_longest_request_fits(complete, reference):
    assert complete(reference.prompt(15, MAX_LENGTH - 8), num_tokens=8) == 0


def test_the_demo_reads_a_streamed_chat(server):
    system = "You answer questions about the capitals of Europe, in a single short sentence."
    first, second = (
        ask(server, system, f"What is the capital of {x}?") for x in ("France", "Italy")
    )
    assert "Paris" in first.text
    assert "Rome" in second.text
    assert (first.cached_tokens, second.cached_tokens) == (0, 16)


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_the_openai_client_streams_cancels_and_sees_cached_tokens(server, reference):
    client = openai.OpenAI(base_url=str(server.base_url.join("/v1")), api_key="unused")
    prompt, body = reference.prompt(33, 40), {"ignore_eos": True, "vllm_xargs": {"kvtide_ttl_s": 1}}
    ask = partial(
        client.completions.create, model=MODEL, prompt=prompt, stream=True, extra_body=body
    )
    before = metric(server, "generation_tokens_total")
    with ask(max_tokens=80) as stream:
        next(stream)
    eventually(lambda: not metric(server, "kvtide_in_use_bytes"))
    assert metric(server, "generation_tokens_total") < before + 80
    *chunks, last = ask(max_tokens=3, stream_options={"include_usage": True})
    assert chunks[-1].choices[0].finish_reason == "length"
    assert last.usage.prompt_tokens_details.cached_tokens == 32


@pytest.mark.long
def test_vllm_bench_serve_runs(server, pytestconfig):
    flags = f"""bench serve --model {MODEL} --base-url {str(server.base_url).rstrip("/")}
        --dataset-name random --random-input-len 20 --random-output-len 2 --num-prompts 3"""
    command = [pytestconfig.getoption("--environment") / "bin" / "vllm", *flags.split()]
    assert re.search(r"Successful requests: +3\b", subprocess.check_output(command, text=True))


def test_the_metrics_account_for_every_token_and_block(server, complete, reference):
    complete(reference.prompt(80, 40), num_tokens=1)
    complete(reference.prompt(21, 100), num_tokens=1)
    eventually(lambda: not metric(server, "kvtide_in_use_bytes"))
    queries, hits = (metric(server, f"prefix_cache_{it}_total") for it in ("queries", "hits"))
    assert metric(server, "kvtide_missed_tokens_total") == queries - hits
    # 30 layers, with keys and values for 3 heads of 64 in float32.
    block_bytes = 16 * 30 * 2 * 3 * 64 * 4
    assert metric(server, "kvtide_mapped_bytes") == SMALLEST_POOL * block_bytes
    assert metric(server, "kvtide_cached_bytes") / block_bytes in (6, 7, 8)
    assert metric(server, "kvtide_evicted_blocks_total") > 0


def test_the_log_puts_the_hit_rate_beside_lrus(server, log):
    queries, hits = (metric(server, f"prefix_cache_{it}_total") for it in ("queries", "hits"))
    lru = {it.labels["scale"]: it.value for it in samples(server) if "lru_hit_tokens_t" in it.name}
    assert 0 < lru["1"] <= lru["2"] <= lru["4"] <= lru["8"] < queries
    line = (
        f"kvtide has hit {hits / queries:.1%} of all prompt tokens. LRU would have hit "
        f"{lru['1'] / queries:.1%} with this pool, and {lru['2'] / queries:.1%} with 2x"
    )
    eventually(lambda: line in log.read_text())
    said = kvtide("status", str(server.base_url))
    assert f"Hit: {hits / queries:.1%} of {queries:,.0f} prompt tokens" in said
    assert f"LRU would have hit: {lru['1'] / queries:.1%} with the device's pool" in said


def test_the_alerts_ask_only_for_what_is_served(server):
    rules = (Path(__file__).parents[2] / "deploy" / "alerts.yml").read_text()
    assert set() < set(re.findall(r"vllm:\w+", rules)) <= {row.name for row in samples(server)}


def test_the_dashboard_asks_only_for_what_is_served(server):
    dashboard = json.loads((Path(__file__).parents[2] / "docs" / "grafana.json").read_text())
    queries = [it["expr"] for panel in dashboard["panels"] for it in panel["targets"]]
    queries += [it["query"] for it in dashboard["templating"]["list"]]
    labels, asked = {it.name: it.labels for it in samples(server)}, set()
    for query in queries:
        # A metric needs the labels that it is grouped by, and those of its own selector.
        for before, name, selector in re.findall(r"(.*?)(vllm:\w+)(\{.*?\}|)", query):
            asked.add(name)
            used = re.findall(r"by \((\w+)", before) + re.findall(r"(\w+)=", selector)
            # Prometheus adds the pod.
            assert set(used) - {"pod"} <= labels[name].keys()
    ours = {
        it for it in labels if "kvtide" in it and not it.endswith(("_created", "_sum", "_count"))
    }
    assert ours == {name for name in asked if "kvtide" in name}


@pytest.mark.long
def test_a_pool_one_block_too_small_is_refused(tmp_path, pytestconfig):
    with pytest.raises(ServerError), serve(SMALLEST_POOL - 1, tmp_path / "log", pytestconfig):
        pass
    log = (tmp_path / "log").read_text()
    assert "To serve at least one request with the model's max seq len (128)" in log
    assert "the estimated maximum model length is 112" in log
