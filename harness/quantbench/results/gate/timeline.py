"""Several saved runs as one story: the newest time of each case, its verdict, and how it got there."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from quantbench.results.failures import failed_in
from quantbench.results.gate.baseline import Baseline, counted_cases, saved_by_name
from quantbench.results.gate.history import MOST_RUNS, History
from quantbench.results.gate.judge import Judge
from quantbench.results.gate.limits import Tolerances
from quantbench.results.gate.noise import Observation, Series
from quantbench.results.gate.warnings import warnings_about
from quantbench.results.gate.work_judge import WORK_LIMIT, judge_against
from quantbench.results.record import Record
from quantbench.results.run import Failure, Run, SimulatedOutcome
from quantbench.results.work import CountedCase

_TYPICAL_NOISE = 0.05


class Point(NamedTuple):
    run: int
    ratio: float  # to the case's first run, with the machine's state taken out
    regression: float | None  # its time over its base's, if that was called slower


class Timeline:
    def __init__(self, runs: Iterable[Run], problems: Iterable[str] = ()) -> None:
        self.runs = sorted({run.identity: run for run in runs}.values(), key=lambda run: run.datetime)
        # By name and conditions, and then by the run's place.
        self._by_case: dict[tuple[str, str], dict[int, Record]] = defaultdict(dict)
        for place, run in enumerate(self.runs):
            for record in run.records:
                self._by_case[record.name, record.conditions.key][place] = record
        self.failed_kernels = failed_in(self.runs)
        self.notes = list(problems)
        # Of the runs that still have the last word on something.
        for place in sorted({max(own) for own in self._by_case.values()} | set(range(len(self.runs))[-1:])):
            run = self.runs[place]
            self.notes += run.notes
            if not run.complete:
                self.notes.append(f"{run.source} was interrupted, and lacks some cases")
        self._judge_the_unjudged()
        self.counted = self._newest_work()
        self.notes = list(dict.fromkeys(self.notes))

    @cached_property
    def newest(self) -> list[Record]:
        """Without a case that has since failed its check."""
        last_failure = {name: place for place, run in enumerate(self.runs) for name in run.failures}
        return [own[max(own)] for (name, _), own in self._by_case.items() if last_failure.get(name, 0) <= max(own)]

    @cached_property
    def failures(self) -> dict[str, Failure]:
        """Those that no later run has put right."""
        found: dict[str, Failure] = {}
        mended_by: dict[str, set[str]] = {}  # a check that has no time is put right by a later run of the same cases
        only_simulated: set[str] = set()  # what failed on a device is not put right by a simulated pass
        for run in self.runs:
            timed = {record.name for record in run.records}
            outcomes = {name: outcome for own in run.simulated.values() for name, outcome in own.items()}
            mended = timed | {name for name in only_simulated if outcomes.get(name) == "passed"}
            counted = {f"work of {case.name}" for case in run.counted}  # it puts right only what is gone
            found = {name: how for name, how in found.items() if not mended_by[name] & (mended | counted)}
            found |= run.failures
            only_simulated = (only_simulated - run.failures.keys()) | (run.failures.keys() & outcomes.keys())
            never_timed = set(run.untimed_checks)
            mended_by |= {name: {name, *timed} if name in never_timed else {name} for name in run.failures}
            mended_by |= {name: {name, *timed, *counted} for name in run.gone}
        return found

    @cached_property
    def simulated(self) -> dict[str, tuple[str, SimulatedOutcome]]:
        """Each case's target, and its newest outcome on the simulated GPU."""
        by_target = (pair for run in self.runs for pair in run.simulated.items())
        return {name: (target, outcome) for target, own in by_target for name, outcome in own.items()}

    def last_word_on(self, name: str) -> Run:
        """The newest run in which that case failed, or else was timed."""
        if name in self.failures:
            return next(run for run in reversed(self.runs) if name in run.failures)
        return self.runs[max(max(own) for (case, _), own in self._by_case.items() if case == name)]

    @cached_property
    def histories(self) -> list[tuple[Record, list[Point]]]:
        """The newest record of each case that several runs have, with a point for each run."""
        found = []
        for records in (own for own in self._by_case.values() if len(own) > 1):
            newest = records[max(records)]
            series = Series([Observation.of(record) for record in records.values()], 0, _TYPICAL_NOISE)
            # An older run that nobody judged is held to the newest one's limit.
            limit = (newest.verdict and newest.verdict.limit) or math.inf
            points = []
            for (place, record), ratio in zip(records.items(), series.ratios_to_first(), strict=True):
                verdict = record.verdict
                is_slower = verdict.outcome == "slower" if verdict else ratio > limit
                points.append(Point(place, ratio, ((verdict and verdict.ratio) or ratio) if is_slower else None))
            found.append((newest, points))
        return found

    def _newest_work(self) -> list[CountedCase]:
        """Without a case that has since been wrong or gone. One with no verdict is judged against its oldest."""
        newest: dict[str, tuple[CountedCase, Run]] = {}
        for run in self.runs:
            newest = {name: pair for name, pair in newest.items() if name not in run.failures}
            newest |= {case.name: (case, run) for case in run.counted}
        finished = saved_by_name((run for run in self.runs if run.complete), counted_cases)
        for name, (case, run) in newest.items():
            earlier = [saved for saved in finished.get(name, []) if saved.run.datetime < run.datetime]
            if case.verdict is None and earlier:
                base = min(earlier, key=lambda saved: bool(saved.record.differences(case)))
                case.verdict = judge_against(base, case, WORK_LIMIT)
                self.notes.append(f"{run.source} is judged against an older run, {base.run.label}")
        return [case for case, _ in newest.values()]

    def _judge_the_unjudged(self) -> None:
        """A case whose newest run was saved without --benchmark-compare is judged against its oldest."""
        waiting: dict[int, list[dict[int, Record]]] = defaultdict(list)  # by the place of that newest run
        for records in self._by_case.values():
            finished = {place: record for place, record in records.items() if self.runs[place].complete}
            if finished and min(finished) < max(records) and records[max(records)].verdict is None:
                waiting[max(records)].append(finished | {max(records): records[max(records)]})
        for place, cases in waiting.items():
            firsts: dict[int, list[Record]] = defaultdict(list)
            for own in cases:
                firsts[min(own)].append(own[min(own)])
            baseline: Baseline[Record] = Baseline(
                replace(self.runs[first], records=records) for first, records in firsts.items()
            )
            earlier = ((before, own[before]) for own in cases for before in list(own)[-MOST_RUNS - 1 : -1])
            history = History(replace(self.runs[before], records=[record]) for before, record in earlier)
            selected = {record.name for record in self.runs[place].records}
            judge = Judge(baseline, history, Tolerances(), selected=selected)
            for own in cases:
                own[place].verdict = judge.judge(own[place])
            run, bases = self.runs[place], [self.runs[first] for first in firsts]
            self.notes += [f"{run.source} is judged against an older run, {base.label}" for base in bases]
            self.notes += warnings_about(run, bases)
