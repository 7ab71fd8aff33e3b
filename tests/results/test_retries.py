"""Measuring again: "faster" needs the same evidence as "slower"."""

from collections import Counter
from functools import partial
from itertools import cycle

import pytest

from quantbench.results.gate.retries import middle_attempt
from quantbench.results.verdict import Verdict
from support.made_up_times import CASES, FakeMachine, judge_of

LIMIT = 1.2
PAST_THE_LIMIT_AT_FIRST = [
    ([1.5, 1.4, 1.6], 1.5),
    ([1.5, 1.0, 1.02, 1.01, 1.4], 1.02),
    ([1.22, 1.23, 1.24, 1.21, 1.0, 1.01, 1.02, 1.03, 1.04], 1.04),
]
WITHIN_IT_AT_FIRST = [([1.0], 1.0), ([1.08, 1.3, 1.31, 1.32, 1.33], 1.31), ([1.15, 1.3, 1.31, 1.32, 1.1], 1.3)]


def middle_of(ratios):
    """All of them must be taken."""

    def judge(ratio):
        return Verdict("slower" if ratio > LIMIT else "faster" if ratio < 1 / LIMIT else "same", ratio, LIMIT)

    remaining, pauses = iter(ratios), []
    kept = middle_attempt(lambda: next(remaining), judge, pauses.append)
    assert len(pauses) == len(ratios) - 1
    return kept


@pytest.mark.parametrize(("ratios", "kept"), PAST_THE_LIMIT_AT_FIRST + WITHIN_IT_AT_FIRST)
def test_a_suspect_is_measured_again_and_the_middle_attempt_counts(ratios, kept):
    assert middle_of(ratios) == kept


@pytest.mark.parametrize(("ratios", "kept"), PAST_THE_LIMIT_AT_FIRST)
def test_a_faster_case_takes_as_many_attempts_as_its_mirror_image(ratios, kept):
    assert middle_of([1 / ratio for ratio in ratios]) == 1 / kept


def test_a_case_that_is_nearly_faster_claims_nothing_and_is_measured_once():
    assert middle_of([1 / 1.15]) == 1 / 1.15


def test_bursts_that_the_baseline_never_saw_are_called_neither_slower_nor_faster():
    machine = FakeMachine(0.01)
    judge = judge_of(machine.run())
    bursts = cycle([1.25, *[1] * 15, 0.8, *[1] * 15])

    def measure(name, factor):
        return machine.record(name, factor * next(bursts))

    def outcomes(factor, runs, take):
        return Counter(judge.judge(take(partial(measure, name, factor))).outcome for name in CASES * runs)

    confirmed = partial(middle_attempt, judge=judge.judge, pause=lambda seconds: None)
    assert outcomes(1, 16, lambda measure: measure()) == {"same": 360, "slower": 12, "faster": 12}
    assert outcomes(1, 16, confirmed) == {"same": 384}
    assert outcomes(0.6, 1, confirmed) == {"faster": 24}
