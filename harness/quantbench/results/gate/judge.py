"""Judging a case against its accepted baseline, in the light of its history."""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import cache
from typing import Any, Protocol

from quantbench.results.gate.baseline import Baseline, SavedRecord
from quantbench.results.gate.history import History
from quantbench.results.gate.limits import Tolerances, matches
from quantbench.results.gate.noise import (
    Observation,
    Series,
    deviations_to_fail,
    guess_noise,
    placement_noise,
    typical_variance,
)
from quantbench.results.record import HARMLESS_WAIT, Record
from quantbench.results.run import Run
from quantbench.results.verdict import Outcome, Verdict

LEAST_EFFECT = 0.015
CONCLUSIVE = 0.3  # a case that could have been this much slower unseen is not called the same
_WIDEST_LIMIT = 2.0


class Check(Protocol):
    """One expression of --benchmark-compare-fail, as pytest-benchmark parses it."""

    def fails(self, current: Mapping[str, Any], compared: Mapping[str, Any]) -> str | None: ...


class Judge:
    def __init__(
        self,
        baseline: Baseline[Record],
        history: History,
        tolerances: Tolerances,
        checks: Sequence[Check] = (),
        selected: Set[str] | None = None,
        counted: Iterable[str] = (),
    ) -> None:
        """`selected` names all timed cases of the run that is judged. `counted` names those of the baseline of work."""
        self._selected, self._counted = selected, list(counted)
        self._bases: dict[int, Run] = {}
        self.baseline, self._history, self._tolerances, self._checks = baseline, history, tolerances, checks
        self._learned = cache(self._learn)

    @property
    def notes(self) -> list[str]:
        names = [*self.baseline.entries, *self._counted]
        return self._history.problems + [
            f"the limit for {pattern!r} matches no case in the baseline"
            for pattern in self._tolerances.by_pattern
            if not any(matches(pattern, name) for name in names)
        ]

    @property
    def bases(self) -> list[Run]:
        """The accepted runs that were used so far."""
        return list(self._bases.values())

    def judge(self, record: Record) -> Verdict:
        entry = self.baseline.find(record.name, record.conditions)
        if entry is None:
            return Verdict("new")
        self._bases[id(entry.run)] = entry.run
        before, source = entry.record, entry.run.source
        if differences := before.conditions.differences(record.conditions):
            complaint = f"not comparable with {source} ({differences}): match it, or accept a run like this one"
            return Verdict("incomparable", complaint=complaint)

        times = f"median {record.seconds * 1e3:.4g} ms against {before.seconds * 1e3:.4g} ms"
        if not self._checks:
            return self._weigh(Observation.of(record), entry, times)
        ratio = record.seconds / before.seconds
        broken = [check.fails(record.entry["stats"], before.entry["stats"]) for check in self._checks]
        if any(broken):
            complaint = f"slower than {source}: {ratio:.2f}x, {times} ({'; '.join(filter(None, broken))})"
            return Verdict("slower", ratio, complaint=complaint, base_seconds=before.seconds)
        return Verdict("same", ratio, base_seconds=before.seconds)

    def _weigh(self, now: Observation, entry: SavedRecord, times: str) -> Verdict:
        all_series, variance = self._learned(_noise_pool(entry.record))
        series = all_series[entry.record.name, entry.identity]
        change = series.change(now, variance)
        deviation = change.deviation
        if self._selected is not None and not _has_the_same_cases(entry.run, self._selected):
            deviation = math.hypot(deviation, placement_noise(entry.record))
        noise = min(math.exp(deviations_to_fail(len(all_series), series.steps) * deviation), _WIDEST_LIMIT)
        if now.waited > HARMLESS_WAIT:
            noise /= max(1 - now.waited, 0.5)
        tolerated = self._tolerances.of(entry.record.name)
        ratio, machine = math.exp(change.size), math.exp(change.machine)
        limit = max(noise, 1 + (tolerated or LEAST_EFFECT))

        def verdict(outcome: Outcome, complaint: str | None = None) -> Verdict:
            other_runs = len(series.observations) - 1
            return Verdict(outcome, ratio, limit, machine, other_runs, complaint, entry.record.seconds)

        if ratio < 1 / limit:
            return verdict("faster")
        if ratio <= limit:
            return verdict("same" if noise <= 1 + (tolerated or CONCLUSIVE) else "inconclusive")
        complaint = f"slower than {entry.run.source}: {ratio:.2f}x, and the limit is {limit:.2f}x ({times}"
        complaint += f", of which the machine's state explains {machine:.2f}x)" if now.state else ")"
        last = series.observations[-1]
        if last.outcome != "slower" and (step := math.exp(series.since(last, now))) <= limit and series.steps:
            complaint += f". It has crept up, and is only {step:.2f}x the last run"
        return verdict("slower", complaint)

    def _learn(self, pool: str) -> tuple[dict[Any, Series], float]:
        """The series of all accepted cases of one pool, and their typical variance."""
        newest = {
            (entry.record.name, entry.record.conditions.key): entry
            for entries in self.baseline.entries.values()
            for entry in entries
            if _noise_pool(entry.record) == pool
        }
        accepted = [entry.record for entry in newest.values()]
        guess = guess_noise(list(map(Observation.of, accepted)), accepted[0].conditions.timer)
        series = {}
        for entry in newest.values():
            records, place = self._history.around(entry)
            series[entry.record.name, entry.identity] = Series(list(map(Observation.of, records)), place, guess)
        return series, typical_variance(list(series.values()))


def _has_the_same_cases(run: Run, selected: Set[str]) -> bool:
    return selected - {*run.skipped, *run.failures, *run.disturbed} == {record.name for record in run.records}


def _noise_pool(record: Record) -> str:
    """Cases that were measured in one way learn from each other's noise."""
    return f"{record.kind} {record.conditions.timing}"
