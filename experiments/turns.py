"""Timing kernels in short turns, so that a machine whose speed drifts slows them all alike."""

import statistics
import time
from functools import partial

from quantbench.runner.timing.sampling import collect
from quantbench.runner.timing.turns import time_in_turns

TURNS = 7
SETTLE_SECONDS = 0.02  # for one library's idle threads to stop spinning before the next is timed


def time_kernels(subjects, timing):
    """{name: CheckedKernel} -> {name: seconds}. Each is checked as in the suite."""

    def turn(subject):
        if timing.threads > 1:
            time.sleep(SETTLE_SECONDS)
        return statistics.median(collect(subject.sample, timing))

    for subject in subjects.values():
        subject.check_before_timing()
    turns = time_in_turns([partial(turn, subject) for subject in subjects.values()], range(TURNS), shuffle=True)
    for subject in subjects.values():
        subject.check_after_timing()
    return dict(zip(subjects, map(statistics.median, turns), strict=True))
