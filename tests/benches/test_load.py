"""The load benchmark's clients, its skipping of decodes, and its choice of stock's flags."""

from itertools import islice

import pytest

import load
from kvtide.simulate._results import Outcome, Results, best_of
from support.clients import generated_agent, unrelated_prompts
from support.virtual_server import Patience, VirtualServer


@pytest.mark.parametrize("backend", ["default", "kvtide"])
def test_skipping_decodes_does_not_change_the_figures(backend):
    def run(skips_repeats):
        server = VirtualServer(backend, skips_repeats=skips_repeats)
        for seed in range(3):
            server.connect(generated_agent(seed), after=seed)
        return server.run(12)

    stepped, skipped = run(False), run(True)
    assert skipped.hit_tokens == stepped.hit_tokens > 0
    assert skipped.seconds == pytest.approx(stepped.seconds, rel=0.01)
    assert skipped.first_token_seconds == pytest.approx(stepped.first_token_seconds, abs=0.1)


def test_a_turn_fails_once_its_retries_time_out_and_each_class_has_its_own_figures():
    server = VirtualServer("default", max_num_seqs=1)
    server.connect(islice(unrelated_prompts("first", 1000, 1000), 1), client_class="served")
    blocked = islice(unrelated_prompts("second", 1000), 1)
    server.connect(blocked, 1, "blocked", Patience(timeout=2, retries=2, backoff=0.5))
    total = server.run()
    served, blocked = server.results_by_class.values()
    assert (served.num_answered, served.num_timeouts, served.num_failed) == (1, 0, 0)
    assert (blocked.num_answered, blocked.num_timeouts, blocked.num_failed) == (0, 3, 1)
    assert blocked.first_token_seconds == pytest.approx([3 * 2 + 2 * 0.5], abs=0.1)
    assert (total.num_answered, total.num_failed, server.scheduler.requests) == (1, 1, {})


def test_the_best_flags_serve_the_most_and_the_wait_breaks_a_tie():
    def outcome(num_answered, wait):
        return Outcome(1, "Stock", "", Results(60, num_answered, first_token_seconds=[wait]), {})

    outcomes = [outcome(50, 1), outcome(100, 9), outcome(99, 5)]
    assert best_of(outcomes) is outcomes[2]


@pytest.mark.parametrize("arguments", ["--clients 0", "--timeout 0", "--chat nan", "--batch -1"])
def test_a_bad_option_is_named(arguments, tmp_path, capsys):
    with pytest.raises(SystemExit):
        load.main([*arguments.split(), "--plot", str(tmp_path / "chart.svg")])
    assert arguments.split()[0] in capsys.readouterr().err.splitlines()[-1]
