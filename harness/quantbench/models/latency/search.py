"""The highest concurrency at which a server stays within limits on TTFT and TPOT."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from quantbench.errors import InputError
from quantbench.models.latency.metrics import PERCENTILES
from quantbench.models.options import require_within
from quantbench.results.details import LatencyLimits, ServingResult
from quantbench.results.record import Record


def checked_limits(max_ttft: float | None, max_tpot: float | None, percentile: int) -> LatencyLimits | None:
    """From the options of those names."""
    limits = LatencyLimits(max_ttft, max_tpot, percentile)
    for name, limit in limits.given.items():
        require_within(f"--max-{name}", limit, 0.001, 100_000_000)
    if limits.given and percentile not in PERCENTILES:
        raise InputError(f"--percentile cannot be {percentile}: use {', '.join(map(str, PERCENTILES))}")
    return limits if limits.given else None


def _are_met(limits: LatencyLimits, result: ServingResult) -> bool:
    """A request that failed met no limit."""
    is_within = not result.failed
    for name, limit in limits.given.items():
        if (time := result.metrics[f"{name}_p{limits.percentile}_ms"]) is None:
            cause = "; ".join(result.warnings) or "a reply of one token has none"
            raise InputError(f"--max-tpot needs a TPOT, and there is none at concurrency {result.concurrency}: {cause}")
        is_within &= time <= limit
    return is_within


@dataclass
class Sweep:
    """The concurrencies that one command has measured."""

    measure: Callable[[int], Record]
    limits: LatencyLimits | None
    records: list[Record] = field(default_factory=list)
    outcomes: dict[int, bool] = field(default_factory=dict)

    @property
    def results(self) -> list[ServingResult]:
        return [record.serving for record in self.records if record.serving]

    def is_within(self, level: int) -> bool:
        self.records.append(self.measure(level))
        if self.limits:
            result = self.results[-1]
            result.within_limits = self.outcomes[level] = _are_met(self.limits, result)
            result.latency_limits = self.limits
            self.records.sort(key=lambda record: record.serving.concurrency if record.serving else 0)
        return self.outcomes.get(level, True)

    def search(self, ceiling: int) -> None:
        """Doubles the concurrency until it is past the limits, then halves the gap. Latency is taken to rise."""
        within, past = 0, ceiling + 1
        while within + 1 < past:
            level = min(max(2 * within, 1), ceiling) if past > ceiling else (within + past) // 2
            if self.is_within(level):
                within = level
            else:
                past = level


def highest_within(outcomes: Mapping[int, bool]) -> tuple[int, int | None]:
    """The highest concurrency below any that was past the limits, or 0; and the lowest that was past them."""
    past = min((level for level, is_within in outcomes.items() if not is_within), default=None)
    return max((level for level in outcomes if past is None or level < past), default=0), past
