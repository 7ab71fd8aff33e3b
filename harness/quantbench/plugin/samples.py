"""Handing our own samples to pytest-benchmark, through its public API."""

from collections.abc import Callable, Sequence
from typing import Any

from quantbench.results.record import Record


class _ReplayClock:
    """pytest-benchmark reads its timer before and after each round: this gives it 0, and then the sample."""

    __name__ = "quantbench"

    def __init__(self) -> None:
        self.pending = 0.0

    def __call__(self) -> float:
        reading, self.pending = self.pending, 0.0
        return reading


CLOCK = _ReplayClock()


def store_record(benchmark: Any, record: Record, profiled: Callable[[], object] | None = None) -> None:
    benchmark.extra_info.update(record.extra_info())
    store_samples(benchmark, record.samples, profiled)


def store_samples(benchmark: Any, samples: Sequence[float], profiled: Callable[[], object] | None = None) -> None:
    """The test must carry `pytest.mark.benchmark(timer=CLOCK)`. --benchmark-cprofile sees `profiled`, or nothing."""
    remaining = iter(samples)

    def next_round() -> None:
        CLOCK.pending = next(remaining, 0.0)
        if not CLOCK.pending and profiled:  # pytest-benchmark profiles the calls after the last round
            profiled()

    if not profiled:
        benchmark.cprofile = None
    benchmark.pedantic(next_round, rounds=len(samples), iterations=1)
