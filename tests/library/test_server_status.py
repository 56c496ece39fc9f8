"""`kvtide status URL` on made-up metrics. `tests/e2e/test_serving.py` has a real server's."""

import json
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from kvtide.cli import main
from support.local_server import free_port

GIB = 2**30
OF_EACH_RANK = {
    "kvtide_mapped_bytes": 4 * GIB,
    "kvtide_in_use_bytes": GIB,
    "kvtide_cached_bytes": 2 * GIB,
    "kvtide_host_bytes": 10 * GIB,
    "kvtide_host_cached_bytes": 5 * GIB,
    "kvtide_disk_bytes": 100 * GIB,
    "kvtide_disk_used_bytes": 10 * GIB,
    "prefix_cache_queries_total": 1000,
    "prefix_cache_hits_total": 500,
    "kvtide_host_hit_tokens_total": 300,
    "kvtide_disk_hit_tokens_total": 100,
    'kvtide_missed_tokens_total cause="never_seen"': 200,
    'kvtide_missed_tokens_total cause="evicted"': 0,
    'kvtide_lru_hit_tokens_total scale="1"': 400,
    'kvtide_lru_hit_tokens_total scale="2"': 600,
    'kvtide_placed_requests_total outcome="stayed"': 3,
    'kvtide_placed_requests_total outcome="new"': 1,
    'kvtide_feature_info feature="holds",state="on",cause=""': 1,
    'kvtide_feature_info feature="moves",state="off",cause=""': 1,
    'kvtide_feature_info feature="dedup",state="off",cause="a connector reads"': 1,
    'kvtide_feature_info feature="dedup",state="on",cause=""': 0,
    "num_requests_running": 7,
    "num_requests_waiting": 3,
    "kvtide_held_requests": 2,
}


def metrics(model="org/model"):
    series = ((*key.partition(" "), value) for key, value in OF_EACH_RANK.items())
    return "".join(
        f'vllm:{name}{{model_name="{model}",engine="{rank}",{labels}}} {value}\n'
        for name, _, labels, value in series
        for rank in range(2)
    )


@pytest.fixture
def serve(tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()

        def serve(text):
            (tmp_path / "metrics").write_text(text)
            return f"http://127.0.0.1:{server.server_port}"

        yield serve
        server.shutdown()


def test_the_ranks_add_up_and_their_shared_disk_counts_once(serve, capsys):
    assert main(["status", serve(metrics())]) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line] == [
        "Serving org/model",
        "On: holds",
        "Off: dedup, because a connector reads",
        "TIER SIZE FILLED HIT",
        "device 8 GiB 75.0% 50.0%",
        "host 20 GiB 50.0% 20.0%",
        "disk 100 GiB 10.0% 10.0%",
        "Hit: 80.0% of 2,000 prompt tokens",
        "LRU would have hit: 40.0% with the device's pool, 60.0% with 2x",
        "Missed: 20.0% never_seen",
        "Placed: 75.0% stayed, 25.0% new",
        "RANK RUNNING WAITING OF THOSE, HELD",
        "0 7 3 2",
        "1 7 3 2",
    ]


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/metrics"])
def test_any_address_of_the_server_will_do(serve, capsys, ending):
    assert main(["status", "--json", serve(metrics()).removeprefix("http://") + ending]) == 0
    assert json.loads(capsys.readouterr().out)["prompt_tokens"] == 2000


def test_a_models_name_cannot_command_the_terminal(serve, capsys):
    assert main(["status", serve(metrics("\x1b[2Jmodel"))]) == 0
    assert r"\x1b[2Jmodel" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("vllm:num_requests_running 0\n", "without --kv-cache-backend kvtide"),
        ("<html><body>Sign in</body></html>", "not in Prometheus's text format"),
    ],
)
def test_another_kind_of_server_is_named(serve, capsys, text, cause):
    assert main(["status", serve(text)]) == 1
    assert cause in capsys.readouterr().err


def test_an_address_that_leads_to_no_server_is_named(serve, capsys):
    for url, cause in (
        (f"127.0.0.1:{free_port()}", "refused"),
        (serve("") + "/elsewhere", "not found"),
        ("file:///metrics", "not a server's URL"),
    ):
        assert main(["status", url]) == 1
        assert cause in capsys.readouterr().err
