"""Telling the machine's state from the kernel's speed, on a fake clock."""

from types import SimpleNamespace

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from quantbench.runner.timing import stopwatch, yardsticks


class FakeCore:
    """Its vector units run at half speed until they have worked for 2 ms, and a neighbour slows everything."""

    def __init__(self, monkeypatch):
        self.now, self.warm_for, self.load, self.off_core = 1.0, 0.0, 1.0, 0.0
        clocks = SimpleNamespace(perf_counter=lambda: self.now + self.off_core, thread_time=lambda: self.now)
        monkeypatch.setattr(yardsticks, "time", clocks)
        monkeypatch.setattr(stopwatch, "time", clocks)
        monkeypatch.setattr(stopwatch, "_has_scheduler_statistics", lambda: True)
        monkeypatch.setattr(yardsticks, "_vector_work", lambda: self.vector)
        monkeypatch.setattr(yardsticks, "_scalar_work", self.scalar)

    def vector(self):
        seconds = 1e-4 * self.load * (1 if self.warm_for >= 0.002 else 2)
        self.now, self.warm_for = self.now + seconds, self.warm_for + seconds

    def scalar(self):
        self.now += 1e-4 * self.load
        self.off_core += 0.004  # another process's turn

    def stall(self, seconds):
        self.now, self.warm_for = self.now + seconds * self.load, 0.0
        return seconds * self.load


def measure(core, loads):
    sticks, samples = yardsticks.Yardsticks(0, hot=True), []
    for core.load in loads:
        samples.append(core.stall(0.03))
        sticks.read()
    return sticks, samples


def test_a_kernel_that_stalls_does_not_slow_the_yardstick(monkeypatch):
    sticks, samples = measure(FakeCore(monkeypatch), [1, 1, 1])
    assert sticks.beside(samples) == pytest.approx({"vector": 1e-4, "scalar": 1e-4})


def test_a_neighbour_that_arrives_midway_is_seen_in_the_median_and_is_no_noise(monkeypatch):
    sticks, samples = measure(FakeCore(monkeypatch), [1, 1, 1.8, 1.8, 1.8])
    assert sticks.beside(samples) == pytest.approx({"vector": 1.8e-4, "scalar": 1.8e-4})
    assert sticks.levelled(samples) == pytest.approx([300] * 5)


def test_the_yardsticks_run_on_one_thread_whatever_the_kernel_may_use(monkeypatch):
    def blas_threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    seen = set()
    yardsticks._blas.cache_clear()  # other tests load more libraries
    monkeypatch.setattr(yardsticks, "_scalar_work", lambda: seen.update(blas_threads()))
    with threadpool_limits(2, user_api="blas"):
        yardsticks.Yardsticks(0, hot=True).read()
        assert (seen, blas_threads()) == ({1}, {2})
