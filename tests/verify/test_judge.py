"""How `kvtide verify` compares logprobs."""

import math

import pytest

from kvtide.verify._judge import largest_difference, tolerance, why_blind
from kvtide.verify._messages import Answer, Calibrated


def answer(*logprobs, token=7):
    count = len(logprobs)
    return Answer([1], [token] * count, [[7, 8]] * count, list(logprobs))


def test_the_largest_difference_may_be_in_a_token_that_was_not_chosen():
    answers = [answer([-1.0, -2.0]), answer([-1.0, -2.0], [-1.0, -2.0])]
    scores = [[[-1.25, -2.0]], [[-1.0, -2.0], [-1.0, -2.5]]]
    assert largest_difference(answers, scores) == (0.5, 1, 1)


def test_a_near_tie_that_stock_breaks_the_other_way_is_a_small_difference():
    assert largest_difference([answer([-1.0, -1.001])], [[[-1.001, -1.0]]]).size < 0.002


@pytest.mark.parametrize(
    ("ours", "theirs"), [([-1.0, math.nan], [-1.0, -2.0]), ([-1.0, -2.0], [-1.0, math.nan])]
)
def test_a_nan_on_either_side_is_an_infinite_difference(ours, theirs):
    answers, scores = [answer([-1.0, -2.0], ours)], [[[-1.0, -2.0], theirs]]
    assert largest_difference(answers, scores).size == math.inf


def test_a_token_that_both_rule_out_is_no_difference():
    assert largest_difference([answer([0.0, -math.inf])], [[[0.0, -math.inf]]]).size == 0


def test_right_logprobs_do_not_excuse_a_wrong_token():
    assert largest_difference([answer([-1.0, -2.0], token=8)], [[[-1.0, -2.0]]]).size == math.inf


def test_the_tolerance_follows_stocks_noise_down_to_the_dtypes_rounding():
    noisy, exact = Calibrated(noise=0.1, signal=5), Calibrated(noise=0, signal=5)
    assert tolerance(noisy, "bfloat16") == pytest.approx(0.4)
    assert tolerance(exact, "bfloat16") > tolerance(exact, "float16") > tolerance(exact, "float32")
    assert tolerance(exact, "float32") > 0


@pytest.mark.parametrize(
    ("noise", "signal", "is_blind"),
    [(0.1, 5, False), (0.1, 0.3, True), (math.inf, 5, True), (0.1, math.inf, True)],
)
def test_a_comparison_must_be_able_to_show_a_wrong_cache(noise, signal, is_blind):
    assert (why_blind(Calibrated(noise, signal), "bfloat16") is not None) == is_blind
