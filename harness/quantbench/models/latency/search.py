"""The highest concurrency at which a server stays within limits on TTFT and TPOT."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from quantbench.errors import InputError
from quantbench.models.latency.metrics import PERCENTILES
from quantbench.models.options import require_within
from quantbench.results.record import Record


@dataclass(frozen=True)
class LatencyLimits:
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    percentile: int = 90

    def __post_init__(self) -> None:
        for name, limit in self._given.items():
            require_within(f"--max-{name}", limit, 0.001, 100_000_000)
        if self.percentile not in PERCENTILES:
            raise InputError(f"--percentile cannot be {self.percentile}: use {', '.join(map(str, PERCENTILES))}")

    @property
    def _given(self) -> dict[str, float]:
        return {name: limit for name, limit in (("ttft", self.ttft_ms), ("tpot", self.tpot_ms)) if limit is not None}

    @property
    def words(self) -> str:
        limits = (f"{name.upper()} {limit:g} ms" for name, limit in self._given.items())
        return f"p{self.percentile} {' and '.join(limits)}"

    def are_met_by(self, info: Mapping[str, Any]) -> bool:
        """A request that failed met no limit."""
        times = {name: info["metrics"][f"{name}_p{self.percentile}_ms"] for name in self._given}
        if None in times.values():
            cause = "; ".join(info["warnings"]) or "a reply of one token has none"
            raise InputError(
                f"--max-tpot needs a TPOT, and there is none at concurrency {info['concurrency']}: {cause}"
            )
        return not info["failed"] and all(times[name] <= limit for name, limit in self._given.items())


@dataclass
class Sweep:
    """The concurrencies that one command has measured."""

    measure: Callable[[int], Record]
    limits: LatencyLimits | None
    records: list[Record] = field(default_factory=list)
    outcomes: dict[int, bool] = field(default_factory=dict)

    def is_within(self, level: int) -> bool:
        record = self.measure(level)
        self.records.append(record)
        if self.limits:
            self.outcomes[level] = self.limits.are_met_by(record.details)
            judged = {"latency_limits": asdict(self.limits), "within_limits": self.outcomes[level]}
            self.records[-1] = replace(record, details={**record.details, **judged})
            self.records.sort(key=lambda each: each.details["concurrency"])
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
