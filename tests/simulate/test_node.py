"""The simulator's ranks, balancers and clients."""

from itertools import islice

import pytest

from kvtide.simulate._balancers import PrefixRouter, VllmBalancer
from kvtide.simulate._engine import QWEN3_32B_ON_H100
from kvtide.simulate._node import Node
from support.clients import generated_agent, unrelated_prompts

HOST = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": {"host": "100GiB"}}


def with_agents(num_agents, backend="default", **settings):
    node = Node(backend, **settings)
    for seed in range(num_agents):
        node.connect(generated_agent(seed), after=seed)
    return node


def one_request(name, num_tokens, num_output_tokens):
    return islice(unrelated_prompts(name, num_tokens, num_output_tokens), 1)


def test_a_request_that_no_rank_could_serve_is_refused():
    node = Node("default")
    node.connect(one_request("long", 400_000, 1))
    with pytest.raises(ValueError, match="tokens exceeds the engine"):
        node.run(seconds=1)


def test_a_request_alone_takes_the_sum_of_its_steps():
    node, costs = Node("default"), QWEN3_32B_ON_H100.costs
    node.connect(one_request("alone", 10_000, 700), after=3)
    results = node.run()
    prefill = costs.seconds([range(8192)]) + costs.seconds([range(8192, 10_000)])
    decodes = sum(costs.seconds([range(end, end + 1)]) for end in range(10_000, 10_699))
    assert results.first_token_seconds == pytest.approx([prefill])
    assert results.seconds == pytest.approx(3 + prefill + decodes, rel=0.002)


@pytest.mark.parametrize(
    "settings",
    [
        {"lockstep": False},
        {"lockstep": True},
        {"backend": "kvtide", "additional_config": HOST},
        {"long_prefill_token_threshold": 512},
        {"long_prefill_token_threshold": 512, "kv_offloading_size": 100, "lockstep": True},
    ],
    ids=["alone", "lockstep", "host", "small chunks", "small chunks and offloading"],
)
def test_skipping_decodes_does_not_change_a_nodes_figures(settings):
    stepped, skipped = (
        with_agents(3, num_ranks=2, balancer=PrefixRouter, skips_repeats=skips, **settings).run(10)
        for skips in (False, True)
    )
    assert skipped.hit_tokens == stepped.hit_tokens > 0
    assert skipped.seconds == pytest.approx(stepped.seconds, rel=0.01)
    assert skipped.first_token_seconds == pytest.approx(stepped.first_token_seconds, abs=0.1)


def test_in_lockstep_a_decode_waits_for_another_ranks_prefill():
    def seconds_for_the_decode(lockstep):
        node = Node("default", num_ranks=2, lockstep=lockstep, balancer=PrefixRouter)
        node.connect(one_request("decode", 100, 10))
        node.connect(one_request("prefill", 100_000, 1))
        return node.run(1).seconds

    assert seconds_for_the_decode(True) > 20 * seconds_for_the_decode(False)


def test_a_router_keeps_the_hits_that_vllms_balancer_loses():
    routed, balanced = (
        with_agents(8, num_ranks=4, balancer=balancer) for balancer in (PrefixRouter, VllmBalancer)
    )
    assert routed.run(60).hit_rate > balanced.run(60).hit_rate + 0.15
    assert all(rank.num_prefilled_tokens for rank in routed.ranks + balanced.ranks)


def test_a_restart_loses_the_cache_and_no_request():
    node, turn = Node("kvtide"), next(unrelated_prompts("again", 20_000))
    node.connect(iter([turn] * 3))
    node.run(2)
    node.run(seconds=node.now + 1)
    node.restart()
    assert node.run().num_answered == 3
    assert node.ranks[0].num_prefilled_tokens == 20_000
