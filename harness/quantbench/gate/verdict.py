"""Judging a case against its accepted baseline, in the light of its history."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any, Literal, Protocol

from quantbench.gate.baseline import Baseline, Entry
from quantbench.gate.history import History
from quantbench.gate.limits import Limits, matches
from quantbench.gate.noise import Reading, Series, deviations_to_fail, guess_noise, typical_variance
from quantbench.gate.runs import Record

LEAST_EFFECT = 0.015
CONCLUSIVE = 0.3  # a case that could have been this much slower unseen is not called the same
_WIDEST_LIMIT = 2.0
_HARMLESS_WAIT = 0.05

Statistics = Mapping[str, Any]
Outcome = Literal["same", "inconclusive", "faster", "slower", "new", "incomparable"]


class Check(Protocol):
    """One expression of --benchmark-compare-fail, as pytest-benchmark parses it."""

    def fails(self, current: Statistics, compared: Statistics) -> str | None: ...


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    ratio: float | None = None  # the time over the baseline's, corrected for the machine's state
    limit: float | None = None  # the smallest ratio that would have failed
    machine: float | None = None  # the factor that the machine's state accounts for
    history: int = 0  # the other runs that the noise was learned from
    complaint: str | None = None

    @property
    def is_suspect(self) -> bool:
        """Slower, or near enough that one lucky measurement could hide it."""
        return self.outcome == "slower" or bool(self.ratio and self.limit and self.ratio**2 > self.limit)

    def as_stored(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


class Judge:
    def __init__(self, baseline: Baseline, history: History, limits: Limits, checks: Sequence[Check] = ()) -> None:
        self.baseline, self.history, self.limits, self._checks = baseline, history, limits, checks
        self._learned = cache(self._learn)

    @property
    def notes(self) -> list[str]:
        unused = [each for each in self.limits.by_pattern if not any(matches(each, n) for n in self.baseline.entries)]
        return self.history.problems + [f"the limit for {each!r} matches no case in the baseline" for each in unused]

    def judge(self, record: Record) -> Verdict:
        name, stats, info = record["name"], record["stats"], record["extra_info"]
        entry = self.baseline.find(name, info)
        if entry is None:
            return Verdict("new")
        if differences := entry.differences(info):
            complaint = f"not comparable with {entry.source} ({differences}): match it, or accept a run like this one"
            return Verdict("incomparable", complaint=complaint)

        before = entry.record["stats"]
        times = f"median {stats['median'] * 1e3:.4g} ms against {before['median'] * 1e3:.4g} ms"
        if not self._checks:
            return self._weigh(Reading.of(record), entry, times)
        ratio = stats["median"] / before["median"]
        if broken := "; ".join(filter(None, (check.fails(stats, before) for check in self._checks))):
            return Verdict("slower", ratio, complaint=f"slower than {entry.source}: {ratio:.2f}x, {times} ({broken})")
        return Verdict("same", ratio)

    def _weigh(self, now: Reading, entry: Entry, times: str) -> Verdict:
        all_series, variance = self._learned(_manner(entry))
        series = all_series[entry.record["name"], entry.identity]
        change = series.change(now, variance)
        noise = min(math.exp(deviations_to_fail(len(all_series), series.steps) * change.deviation), _WIDEST_LIMIT)
        if now.waited > _HARMLESS_WAIT:
            noise /= max(1 - now.waited, 0.5)
        tolerated = self.limits.of(entry.record["name"])
        ratio, machine, limit = (
            math.exp(change.size),
            math.exp(change.machine),
            max(noise, 1 + (tolerated or LEAST_EFFECT)),
        )
        figures = ratio, limit, machine, len(series.readings) - 1
        if ratio < 1 / limit:
            return Verdict("faster", *figures)
        if ratio <= limit:
            return Verdict("same" if noise <= 1 + (tolerated or CONCLUSIVE) else "inconclusive", *figures)

        complaint = f"slower than {entry.source}: {ratio:.2f}x, and the limit is {limit:.2f}x ({times}"
        complaint += f", of which the machine's state explains {machine:.2f}x)" if now.state else ")"
        last = series.readings[-1]
        if last.outcome != "slower" and (step := math.exp(series.since(last, now))) <= limit and series.steps:
            complaint += f". It has crept up, and is only {step:.2f}x the last run"
        return Verdict("slower", *figures, complaint)

    def _learn(self, manner: tuple[Any, ...]) -> tuple[dict[Any, Series], float]:
        """The series of all accepted cases that were measured in one manner, and their typical variance."""
        newest: dict[tuple[Any, ...], Entry] = {}
        for entry in (each for entries in self.baseline.entries.values() for each in entries):
            if _manner(entry) == manner:
                newest[entry.record["name"], *entry.conditions] = entry
        guess = guess_noise([Reading.of(entry.record) for entry in newest.values()], timer=manner[0])
        series = {}
        for entry in newest.values():
            runs, place = self.history.around(entry)
            series[entry.record["name"], entry.identity] = Series(
                [Reading.of(run.record) for run in runs], place, guess
            )
        return series, typical_variance(list(series.values()))


def _manner(entry: Entry) -> tuple[Any, ...]:
    return tuple(str(entry.record["extra_info"].get(name)) for name in ("timer", "device", "cache", "threads", "kind"))
