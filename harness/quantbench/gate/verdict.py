"""Judging one case against its baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from quantbench.gate.baseline import Entry

# Midway, as a ratio, between unchanged and three times slower.
SLOWDOWN_LIMIT = 3**0.5
# The most that a busy machine excuses, so that three times slower still fails.
_MOST_CORRECTION = 1.5

Statistics = Mapping[str, Any]


class Check(Protocol):
    """One expression of --benchmark-compare-fail, as pytest-benchmark parses it."""

    field: str
    threshold: float

    def fails(self, current: Statistics, compared: Statistics) -> str | None: ...


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["passed", "slower", "new", "incomparable"]
    ratio: float | None = None  # the median over the baseline's
    complaint: str | None = None


def judge(stats: Statistics, conditions: Mapping[str, Any], entry: Entry | None, checks: Sequence[Check]) -> Verdict:
    if entry is None:
        return Verdict("new")
    if differences := entry.differences(conditions):
        complaint = f"not comparable with {entry.source} ({differences}): match it, or accept a run like this one"
        return Verdict("incomparable", complaint=complaint)

    before = entry.record["stats"]
    ratio = stats["median"] / before["median"]
    if checks:
        broken = "; ".join(filter(None, (check.fails(stats, before) for check in checks)))
    else:
        limit = SLOWDOWN_LIMIT * _machine_slowdown(conditions, entry.record["extra_info"])
        broken = f"the limit is {limit:.2f}x at the machine's present speed" if ratio > limit else ""
    if not broken:
        return Verdict("passed", ratio)
    times = f"median {stats['median'] * 1e3:.4g} ms against {before['median'] * 1e3:.4g} ms"
    return Verdict("slower", ratio, f"slower than {entry.source}: {ratio:.2f}x, {times} ({broken})")


def _machine_slowdown(now: Mapping[str, Any], before: Mapping[str, Any]) -> float:
    current, stored = (each.get("yardstick_seconds") for each in (now, before))
    if not (isinstance(current, float) and isinstance(stored, float) and stored > 0):
        return 1.0
    return min(max(current / stored, 1 / _MOST_CORRECTION), _MOST_CORRECTION)
