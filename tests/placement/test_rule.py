"""The rule, with no vLLM. Each test is a few requests and what a front end would see of them."""

import itertools
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from kvtide._placement import Capacity, Placement, Prompt

RANKS = 4
POOL = Capacity(device_tokens=300_000)
_words = np.random.RandomState()


@pytest.fixture(autouse=True)
def _seed():
    _words.seed(0)


def text(length):
    return _words.randint(150_000, size=length, dtype=np.int32)


def joined(*parts):
    return np.concatenate(parts)


class Node:
    def __init__(self, capacity=POOL, in_lockstep=False):
        self.placement = Placement(RANKS, in_lockstep=in_lockstep)
        self.now, self._names = 0.0, itertools.count()
        for rank in range(RANKS):
            self.placement.describe(rank, capacity, version=1)

    def send(self, tokens, rank=None, **scope):
        """Leaves the request waiting for its first token."""
        self.name = next(self._names)
        return self.placement.place(self.name, Prompt.of_tokens(tokens, **scope), self.now, rank)

    def serve(self, tokens, rank=None, hit=0, answer=None, **scope):
        choice = self.send(tokens, rank, **scope)
        self.placement.on_first_token(self.name, hit)
        self.now += 1
        context = None if answer is None else Prompt.of_tokens(joined(tokens, answer), **scope)
        self.placement.on_end(self.name, self.now, 200, context)
        return choice

    def known(self, tokens, **scope):
        """The tokens of a prompt that any of the first ranks is thought to have."""
        return self.serve(tokens, rank=RANKS - 1, **scope).num_tokens_elsewhere


def test_it_imports_neither_vllm_nor_torch():
    code = "import sys, kvtide._placement; sys.exit(bool({'vllm', 'torch'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("system_tokens", [0, 500, 20_000])
@pytest.mark.parametrize("turn_tokens", [40, 3_000])
def test_conversations_stay_and_use_every_rank_whatever_they_share(system_tokens, turn_tokens):
    node, system = Node(), text(system_tokens)
    histories = [joined(system, text(turn_tokens)) for _ in range(48)]
    firsts = []
    for history in histories:
        firsts.append(node.send(history))
        node.placement.on_first_token(node.name, system_tokens)
    for name in range(len(histories)):
        node.placement.on_end(name, node.now, 200)
    assert {choice.outcome for choice in firsts} == {"new"}
    assert min(Counter(choice.rank for choice in firsts)[rank] for rank in range(RANKS)) >= 8
    for index in random.Random(0).sample(range(48), 48):
        history = histories[index]
        choice = node.serve(joined(history, text(turn_tokens)), hit=len(history))
        assert (choice.rank, choice.outcome) == (firsts[index].rank, "stayed")


def test_a_system_prompt_spreads_even_when_its_conversations_come_one_at_a_time():
    node, system = Node(), text(2_000)
    ranks = [node.serve(joined(system, text(100)), hit=2_000).rank for _ in range(40)]
    assert set(ranks) == set(range(RANKS))


@pytest.mark.parametrize("system_tokens", [2_000, 8_000, 50_000])
def test_ranks_in_lockstep_compute_a_new_system_prompt_together(system_tokens):
    node, system = Node(in_lockstep=True), text(system_tokens)
    assert len({node.send(joined(system, text(100))).rank for _ in range(RANKS)}) == RANKS


def test_in_lockstep_a_turn_stays_although_another_rank_has_a_long_prefill():
    node, history = Node(in_lockstep=True), text(20_000)
    node.serve(history, rank=0)
    node.send(text(100_000), rank=1)
    node.send(text(6_000), rank=0)
    assert node.send(joined(history, text(100))).rank == 0


def test_a_few_questions_about_a_long_document_compute_it_once():
    node, document = Node(), text(100_000)
    ranks = {node.serve(joined(document, text(20)), hit=100_000).rank for _ in range(5)}
    assert len(ranks) == 1


@pytest.mark.parametrize("length", [5, 300, 8_000])
def test_the_samples_of_one_prompt_spread_evenly(length):
    node, prompt = Node(), text(length)
    counts = Counter(node.send(prompt).rank for _ in range(64))
    assert sorted(counts) == list(range(RANKS))
    assert max(counts.values()) <= 19


def test_a_new_prompt_avoids_a_long_prefill_and_not_the_rank_with_most_requests():
    node = Node()
    for rank in range(1, RANKS):
        node.send(text(60_000), rank)
    for _ in range(3):
        node.send(text(100), rank=0)
    assert node.send(text(1_000)).rank == 0


def test_a_context_moves_only_for_a_queue_that_costs_more_than_computing_it_again():
    for length, outcome in [(60_000, "stayed"), (1_000, "moved")]:
        node, history = Node(), text(length)
        home = node.serve(history).rank
        node.send(text(40_000), home)
        choice = node.send(joined(history, text(100)))
        assert choice.outcome == outcome
        assert (choice.num_tokens_elsewhere > 0.95 * length) == (outcome == "moved")


def test_a_new_context_avoids_the_ranks_whose_contexts_are_between_turns():
    node = Node()
    for rank in (0, 1, 3):
        node.serve(text(100_000), rank)
    assert {node.serve(text(5_000)).rank for _ in range(4)} == {2}


def test_a_turn_is_known_by_the_answer_before_it_too():
    node, question, answer = Node(), text(10), text(2_000)
    node.serve(question, rank=0, answer=answer)
    assert node.known(joined(question, answer, text(10))) >= 2_000


def test_a_turn_is_known_although_the_template_has_changed_the_end_of_the_last():
    node, history = Node(), text(1_597)
    home = node.serve(joined(history, text(4))).rank
    assert node.send(joined(history, text(300)))[:2] == (home, "stayed")


@pytest.mark.parametrize(
    ("other", "known"),
    [
        ({"scope": "a", "media": [(512, "cat")]}, 1_024),
        ({"scope": "b", "media": [(512, "cat")]}, 0),
        ({"scope": "a", "media": [(512, "dog")]}, 512),
        ({"scope": "a", "media": [(513, "cat")]}, 512),
    ],
)
def test_scopes_and_images_keep_prefixes_apart(other, known):
    node, tokens = Node(), text(1_024)
    node.serve(tokens, rank=0, scope="a", media=[(512, "cat")])
    assert node.known(tokens, **other) == known


@pytest.mark.parametrize("length", [0, 9, 40, 64, 100])
def test_keys_that_are_extended_equal_those_made_at_once(length):
    tokens, apart = text(100), ("scope", [(3, "cat"), (35, "dog")])
    known = Prompt.of_tokens(tokens[:length], *apart).keys
    extended, whole = Prompt.of_tokens(tokens, *apart, known), Prompt.of_tokens(tokens, *apart)
    assert extended.keys.tolist() == whole.keys.tolist()


def test_the_order_of_blocks_and_tokens_matters():
    tokens = text(64)
    variants = [tokens, np.roll(tokens, 16), joined(tokens[1::-1], tokens[2:])]
    assert len({Prompt.of_tokens(variant).keys[-1] for variant in variants}) == 3


def test_a_new_version_voids_one_ranks_prefixes_and_those_of_its_requests_in_flight():
    node, (ended, running, other) = Node(), [text(1_024) for _ in range(3)]
    node.serve(ended, rank=0)
    node.serve(other, rank=1)
    node.send(running, rank=0)
    node.placement.describe(0, POOL, version=2)
    node.placement.describe(1, POOL, version=1)
    node.placement.on_end(node.name, node.now, 10)
    assert [node.known(tokens) for tokens in (ended, running, other)] == [0, 0, 1_024]


def test_a_rank_that_has_left_gets_nothing():
    node, history = Node(), text(50_000)
    node.serve(history, rank=3)
    node.send(text(100), rank=3)
    node.placement.num_ranks = 2
    node.placement.on_end(node.name, node.now, 10)
    assert node.send(joined(history, text(100))).rank < 2


@pytest.mark.parametrize(("host_tokens", "known"), [(0, 0), (1_000_000, 1_024)])
def test_a_prefix_is_thought_lost_once_all_the_ranks_tiers_have_filled(host_tokens, known):
    node, tokens = Node(Capacity(100_000, host_tokens)), text(1_024)
    node.serve(tokens, rank=0)
    for _ in range(6):
        node.serve(text(50_000), rank=0)
    assert node.known(tokens) == known


@pytest.mark.parametrize("has_kept", [False, True])
def test_it_learns_from_the_hits_that_a_rank_keeps_more_than_it_has_said(has_kept):
    node, prompts = Node(Capacity(10_000)), [text(1_024) for _ in range(61)]
    for tokens in prompts:
        node.serve(tokens, rank=0)
    for tokens in prompts[:-1]:
        node.serve(text(1_024 * has_kept), rank=0)
        node.serve(tokens, rank=0, hit=1_024 * has_kept)
    assert node.known(prompts[-1]) == 1_024 * has_kept


@pytest.mark.parametrize(("shared_tokens", "outcome"), [(0, "stayed"), (10**7, "moved")])
def test_a_tier_that_all_ranks_share_makes_a_move_cheap(shared_tokens, outcome):
    node = Node(Capacity(300_000, shared_tokens=shared_tokens))
    for _ in range(60):
        node.serve(tokens := text(512), rank=0)
        node.serve(tokens, rank=1, hit=512 if shared_tokens else 0)
    home = node.serve(history := text(60_000)).rank
    node.send(text(60_000), home)
    assert node.send(joined(history, text(100))).outcome == outcome


def test_any_order_of_calls_leaves_no_load_behind():
    node, rng, prompts = Node(), random.Random(0), [text(0)]
    placement = node.placement
    for _ in range(600):
        name, node.now = rng.randrange(30), node.now + rng.choice([0, 0.1, 1_000])
        match rng.randrange(7):
            case 0 | 1 | 2:
                prompts.append(joined(rng.choice(prompts[-9:])[:4_000], text(rng.randrange(99))))
                assert 0 <= placement.place(name, Prompt.of_tokens(prompts[-1]), node.now)[0] < 4
            case 3:
                placement.on_first_token(name, rng.randrange(5_000))
            case 4 | 5:
                placement.on_end(name, node.now, rng.randrange(50))
            case 6:
                placement.describe(name % RANKS, Capacity(rng.randrange(9_000)), rng.randrange(3))
    for name in range(30):
        placement.on_end(name, node.now)
    assert not placement._loads.any()
