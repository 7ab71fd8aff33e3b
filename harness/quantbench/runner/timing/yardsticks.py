"""Fixed pieces of work, timed between a CPU kernel's samples, that tell the machine's state from the kernel's speed.

Baselines hold their times, so never change one: add another under a new name. None uses code that is under test.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from quantbench.runner.timing.stopwatch import time_alone
from quantbench.runner.timing.timers import CACHE_PASSES

_SLICE_WORDS = 2**20
_WARM_UP_SECONDS = 0.003
_READINGS_AROUND = 20

Measured = TypeVar("Measured")


class Yardsticks:
    def __init__(self, cache_bytes: int, hot: bool) -> None:
        self._work = {"vector": _vector_work(), "scalar": _scalar_work}
        if not hot:  # it would evict the weights
            self._work["memory"] = _memory_work(cache_bytes)
        self._times: dict[str, list[float]] = {name: [] for name in self._work}
        self._last_read = 0.0

    def read(self) -> None:
        with _blas().limit(limits=1):  # or it would start threads, which then spin beside the kernel's
            self._read()

    def _read(self) -> None:
        # After scalar code or a sleep, vector units take about 2 ms to reach full speed. Unless that is waited out,
        # a kernel that stalls slows the yardstick too, and is excused.
        warm = time.thread_time() + min(time.perf_counter() - self._last_read, _WARM_UP_SECONDS)
        while time.thread_time() < warm:
            self._work["vector"]()
        for name, work in self._work.items():
            self._times[name].append(time_alone(work))
        self._last_read = time.perf_counter()

    def read_around(self, measure: Callable[[], Measured]) -> tuple[Measured, dict[str, float]]:
        """For a measurement that cannot be interrupted."""
        for _ in range(_READINGS_AROUND):
            self.read()
        measured = measure()
        for _ in range(_READINGS_AROUND):
            self.read()
        return measured, {name: statistics.median(times) for name, times in self._times.items()}

    def beside(self, samples: Sequence[float]) -> dict[str, float]:
        """Each one's seconds at the median sample. Taken from the ratios, since the state can change midway."""
        median = statistics.median(samples)
        return {
            name: median / statistics.median(sample / own for sample, own in zip(samples, times, strict=True))
            for name, times in self._times.items()
        }

    def levelled(self, samples: Sequence[float]) -> list[float]:
        """The samples, in units of the yardsticks that followed each."""
        states = map(statistics.geometric_mean, zip(*self._times.values(), strict=True))
        return [sample / state for sample, state in zip(samples, states, strict=True)]


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@cache
def _vector_work() -> Callable[[], None]:
    matrix = np.random.default_rng(0).random((96, 96), dtype=np.float32)
    product = np.empty_like(matrix)

    def work() -> None:
        for _ in range(6):
            np.matmul(matrix, matrix, out=product)

    return work


def _scalar_work() -> None:
    total = 0
    for step in range(3000):
        total += step & 3


@cache
def _memory_work(cache_bytes: int) -> Callable[[], None]:
    slices = np.ones((CACHE_PASSES * cache_bytes // (4 * _SLICE_WORDS) + 1, _SLICE_WORDS), dtype=np.float32)
    turns = count()
    return lambda: slices[next(turns) % len(slices)].max()
