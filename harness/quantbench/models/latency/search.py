"""The highest concurrency, or request rate, at which a server stays within limits on TTFT and TPOT."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from quantbench.errors import InputError
from quantbench.models.latency.arrivals import MIN_RATE, is_falling_behind, was_sent_late
from quantbench.models.latency.metrics import PERCENTILES
from quantbench.models.latency.workload import load_words
from quantbench.models.options import require_within
from quantbench.results.details import LatencyLimits, ServingResult
from quantbench.results.record import Record

Level = TypeVar("Level", int, float)  # a number of clients, or of requests a second

_RATE_STEP = 1.1  # between the highest rate that is within the limits and the lowest that is past them
_LOWEST_SHARE = 1 / 8  # of the first rate. Each halving takes twice as long as the last


def checked_limits(max_ttft: float | None, max_tpot: float | None, percentile: int) -> LatencyLimits | None:
    """From the options of those names."""
    limits = LatencyLimits(max_ttft, max_tpot, percentile)
    for name, limit in limits.given.items():
        require_within(f"--max-{name}", limit, 0.001, 100_000_000)
    if limits.given and percentile not in PERCENTILES:
        raise InputError(f"--percentile cannot be {percentile}: use {', '.join(map(str, PERCENTILES))}")
    return limits if limits.given else None


def _are_met(limits: LatencyLimits, result: ServingResult) -> bool:
    """A request that failed met no limit. Nor did a rate that was not sent, or that the server did not keep up with."""
    is_within = not (result.failed or is_falling_behind(result.metrics) or was_sent_late(result.metrics))
    for name, limit in limits.given.items():
        if (time := result.metrics[f"{name}_p{limits.percentile}_ms"]) is None:
            cause = "; ".join(result.warnings) or "a reply of one token has none"
            load = load_words(result.concurrency, result.request_rate)
            raise InputError(f"--max-tpot needs a TPOT, and there is none at {load}: {cause}")
        is_within &= time <= limit
    return is_within


@dataclass
class Sweep(Generic[Level]):
    """The loads that one command has measured."""

    measure: Callable[[Level], Record]
    limits: LatencyLimits | None
    records: list[Record] = field(default_factory=list)
    outcomes: dict[Level, bool] = field(default_factory=dict)

    @property
    def results(self) -> list[ServingResult]:
        return [record.serving for record in self.records if record.serving]

    def is_within(self, level: Level) -> bool:
        self.records.append(self.measure(level))
        if self.limits:
            result = self.results[-1]
            result.within_limits = self.outcomes[level] = _are_met(self.limits, result)
            result.latency_limits = self.limits
            self.records.sort(key=lambda record: record.serving.load if record.serving else 0)
        return self.outcomes.get(level, True)

    def search(self: "Sweep[int]", ceiling: int) -> None:
        """Doubles the concurrency until it is past the limits, then halves the gap. Latency is taken to rise."""
        within, past = 0, ceiling + 1
        while within + 1 < past:
            level = min(max(2 * within, 1), ceiling) if past > ceiling else (within + past) // 2
            if self.is_within(level):
                within = level
            else:
                past = level

    def search_rates(self: "Sweep[float]", first: float, ceiling: float) -> None:
        """Doubles or halves the rate until the limits lie between two, then narrows their ratio."""
        rate = first
        while rate not in self.outcomes:
            self.is_within(rate)
            within, past = highest_within(self.outcomes)
            if past is None:
                rate = min(2 * within, ceiling)
            elif not within:
                rate = max(past / 2, first * _LOWEST_SHARE, MIN_RATE)
            elif past > within * _RATE_STEP:
                rate = float(f"{math.sqrt(within * past):.3g}")


def held_back_by_client(result: ServingResult) -> bool:
    return result.is_client_bound or was_sent_late(result.metrics)


def highest_within(outcomes: Mapping[Level, bool]) -> tuple[Level, Level | None]:
    """The highest load below any that was past the limits, or 0; and the lowest that was past them."""
    past = min((level for level, is_within in outcomes.items() if not is_within), default=None)
    return max((level for level in outcomes if past is None or level < past), default=0), past
