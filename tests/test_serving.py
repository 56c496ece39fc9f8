"""A real `vllm serve --kv-cache-backend kvtide`, in the smallest pool that it accepts."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from demo import MODEL, ask
from local_server import ServerError, vllm_serve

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


def metric(server, name):
    families = text_string_to_metric_families(server.get("/metrics").text)
    (value,) = (s.value for family in families for s in family.samples if s.name == f"vllm:{name}")
    return value


def test_one_log_line_says_that_the_backend_is_on(server, log):
    (line,) = (line for line in log.read_text().splitlines() if "KV cache backend" in line)
    assert f"{SMALLEST_POOL} blocks of 16 tokens, prefix caching on" in line
    assert (
        "scheduler AsyncScheduler, options "
        '{"eviction": "adaptive", "dedup": true, "memory": "auto", "gdn": "auto"}' in line
    )


def test_tokens_are_right_cold_and_after_a_hit(server, complete, reference):
    counters = ("prefix_cache_queries_total", "prefix_cache_hits_total")
    before = [metric(server, name) for name in counters]
    prompt = reference.prompt(0, 50)
    assert complete(prompt, num_tokens=12) == 0
    assert complete(prompt, num_tokens=12) == 48
    assert complete(prompt[:40] + reference.prompt(100, 10), num_tokens=12) == 32
    assert [metric(server, name) for name in counters] == [before[0] + 150, before[1] + 80]


def test_workers_in_a_server_follow_the_remaps(complete, reference, log):
    """Three answers of four blocks each, in a pool of eight, with steps in flight."""
    complete(*[reference.prompt(70, 12)] * 3, num_tokens=44)
    assert "kvtide has merged" in log.read_text()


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


def test_a_pool_one_block_too_small_is_refused(tmp_path, pytestconfig):
    with pytest.raises(ServerError), serve(SMALLEST_POOL - 1, tmp_path / "log", pytestconfig):
        pass
    log = (tmp_path / "log").read_text()
    assert "To serve at least one request with the model's max seq len (128)" in log
    assert "the estimated maximum model length is 112" in log
