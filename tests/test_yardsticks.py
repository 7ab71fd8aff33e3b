"""Telling the machine's state from the kernel's speed, on a fake clock."""

from types import SimpleNamespace

import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from quantbench.measure import timers, yardsticks


class FakeCore:
    """Its vector units run at half speed until they have worked for 2 ms, and a neighbour slows everything."""

    def __init__(self, monkeypatch):
        self.now, self.warm_for, self.load = 1.0, 0.0, 1.0
        monkeypatch.setattr(yardsticks, "time", SimpleNamespace(perf_counter=lambda: self.now))
        monkeypatch.setattr(yardsticks, "_vector_work", lambda: self.vector)
        monkeypatch.setattr(yardsticks, "_scalar_work", self.scalar)

    def vector(self):
        seconds = 1e-4 * self.load * (1 if self.warm_for >= 0.002 else 2)
        self.now, self.warm_for = self.now + seconds, self.warm_for + seconds

    def scalar(self):
        self.now += 1e-4 * self.load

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


def test_a_turn_leaves_out_the_time_that_another_process_had_the_core(monkeypatch):
    nanoseconds, waits = iter([0, 10_000_000]), iter([1.0, 1.004])
    monkeypatch.setattr(timers, "time", SimpleNamespace(perf_counter_ns=lambda: next(nanoseconds)))
    monkeypatch.setattr(timers, "seconds_waited_for_a_core", lambda: next(waits))
    copies = timers.Copies(lambda _: torch.clone, 1, SimpleNamespace(cache_bytes=1, is_gpu=False), hot=True)
    assert timers.UninterruptedTimer(copies, (torch.ones(1, 64),), lambda *_: None).sample()[0] == pytest.approx(0.006)


def test_the_yardsticks_run_on_one_thread_whatever_the_kernel_may_use(monkeypatch):
    def blas_threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    seen = set()
    yardsticks._blas.cache_clear()  # other tests load more libraries
    monkeypatch.setattr(yardsticks, "_scalar_work", lambda: seen.update(blas_threads()))
    with threadpool_limits(2, user_api="blas"):
        yardsticks.Yardsticks(0, hot=True).read()
        assert (seen, blas_threads()) == ({1}, {2})
