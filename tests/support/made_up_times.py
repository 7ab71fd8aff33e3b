"""Runs with seeded noise, whose truth is known."""

import numpy as np

from quantbench.results.gate.baseline import Baseline
from quantbench.results.gate.history import History
from quantbench.results.gate.judge import Judge
from quantbench.results.gate.limits import Tolerances
from quantbench.results.record import Record
from quantbench.results.run import Run

CASES = [f"case{number}-" for number in range(24)]


class FakeMachine:
    """Times with seeded noise between runs and within them. A neighbour slows kernels by `load ** response`."""

    def __init__(self, noise, seed=0, response=1.0):
        self.noise, self.response, self.random = noise, response, np.random.default_rng(seed)

    def record(self, name, factor=1.0, load=1.0, noise=None, **info):
        level = 1e-3 * factor * load**self.response * np.exp(self.random.normal(0, noise or self.noise))
        samples = level * np.exp(self.random.normal(0, self.noise, 15))
        yardsticks = dict.fromkeys(["vector", "scalar", "memory"], 1e-4 * load)
        return Record.from_samples(name, samples.tolist(), {"timer": "cpu", "yardsticks": yardsticks, **info})

    def run(self, planted=1.0, **settings):
        return [self.record(name, planted if name == CASES[0] else 1, **settings) for name in CASES]


def judge_of(accepted, nights=(), **limits):
    history = History(Run(f"{number:03}", records=night) for number, night in enumerate(nights, 1))
    return Judge(Baseline([Run("000", records=accepted)]), history, Tolerances(limits))
