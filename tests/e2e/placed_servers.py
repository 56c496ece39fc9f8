"""`make test-long`: a real server with two ranks and two API servers."""

import random
import re

import pytest

from support.elastic_server import eventually
from support.ranks import complete, converse, counted, two_ranks, words


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def client(folder):
    with two_ranks(folder, {"VLLM_SERVER_DEV_MODE": "1"}) as client:
        yield client
    log = (folder / "ranks.log").read_text()
    assert not re.findall(r".*(?:placement has failed|gets no reports|Task was destroyed).*", log)


@pytest.fixture
def prompt(request):
    return words(random.Random(request.node.name), 640)


def growth(client, name, label):
    before = counted(client, name, label)
    return lambda: counted(client, name, label) - before


@pytest.mark.parametrize("at_once", [1, 6])
def test_conversations_hit_their_history_and_use_both_ranks(client, folder, at_once):
    ranks = growth(client, "request_success", "engine")
    outcomes = growth(client, "kvtide_placed_requests", "outcome")
    history, hit = map(sum, zip(*converse(client, 6, 3, at_once), strict=True))
    print(f"{at_once} at once: {hit / history:.1%} of the history hit. By rank: {dict(ranks())}")
    assert hit >= 0.97 * history
    assert set(ranks()) == {"0", "1"}
    eventually(lambda: outcomes() == {"new": 6, "stayed": 12})


def test_both_api_servers_place_and_say_so(client, folder):
    """A server logs a hit rate only once it has had requests."""
    log = (folder / "ranks.log").read_text()
    for line in ("kvtide places requests on 2 ranks", "kvtide has hit"):
        assert set(re.findall(rf"ApiServer_(\d).*{line}", log)) == {"0", "1"}
    assert re.search("In force: .*placement", log)


def test_the_header_is_obeyed_and_its_miss_is_put_down_to_the_other_rank(client, prompt):
    outcomes = growth(client, "kvtide_placed_requests", "outcome")
    misses = growth(client, "kvtide_missed_tokens", "cause")
    assert complete(client, prompt, rank=0)[1] == 0
    assert complete(client, prompt + prompt[:160], rank=1)[1] == 0
    eventually(lambda: outcomes() == {"pinned": 2})
    assert misses()["other_rank"] == 640
    assert misses().total() == 640 + 800


def test_salts_keep_prefixes_apart(client, prompt):
    for rank, salt in enumerate("ab"):
        complete(client, prompt, rank, cache_salt=salt)
    for salt in "abba":
        assert complete(client, prompt + prompt[:40], cache_salt=salt)[1] >= 640


def test_the_samples_of_one_prompt_use_both_ranks(client, prompt):
    ranks = growth(client, "request_success", "engine")
    complete(client, prompt, n=16)
    eventually(lambda: ranks().total() == 16)
    assert min(ranks()["0"], ranks()["1"]) >= 4


def test_a_reset_is_known_before_the_next_request(client, prompt):
    outcomes = growth(client, "kvtide_placed_requests", "outcome")
    misses = growth(client, "kvtide_missed_tokens", "cause")
    complete(client, prompt, rank=0)
    client.post("/reset_prefix_cache").raise_for_status()
    complete(client, prompt + prompt[:160], rank=1)
    eventually(lambda: outcomes() == {"pinned": 2})
    assert misses()["other_rank"] == 0
