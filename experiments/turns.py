"""Timing kernels in short turns, so that a machine whose speed drifts slows them all alike."""

import random
import statistics
import time
from collections import defaultdict

from quantbench.runner.timing.timers import collect

TURNS = 7
SETTLE_SECONDS = 0.02  # for one library's idle threads to stop spinning before the next is timed


def time_in_turns(subjects, timing):
    """{name: PreparedKernel} -> {name: seconds}. Each is checked as in the suite."""
    for subject in subjects.values():
        subject.check_before_timing()
    turns = defaultdict(list)
    for _ in range(TURNS):
        for name in random.sample(list(subjects), len(subjects)):
            if timing.threads > 1:
                time.sleep(SETTLE_SECONDS)
            turns[name].append(statistics.median(collect(subjects[name].sample, timing)))
    for subject in subjects.values():
        subject.check_after_timing()
    return {name: statistics.median(times) for name, times in turns.items()}
