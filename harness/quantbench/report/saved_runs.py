"""Several saved runs as one story: the newest time of each case, and every verdict along the way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from quantbench.errors import InputError
from quantbench.gate.baseline import Baseline, Entry, entries_of
from quantbench.gate.history import History
from quantbench.gate.limits import Limits
from quantbench.gate.noise import Reading, Series
from quantbench.gate.runs import COMPILER, Record, read_run
from quantbench.gate.verdict import Judge

MOST_FILES = 400
_TYPICAL_NOISE = 0.05


@dataclass(frozen=True)
class Run:
    name: str
    saved: str
    entries: list[Entry]
    failures: dict[str, str]  # by case, of those that have no time
    judged_against: str = ""  # the file, where the verdicts are the report's and not the run's own


@dataclass(frozen=True)
class Point:
    run: int
    ratio: float  # to the case's first run, with the machine's state taken out
    is_regression: bool


def expand_folders(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for the runs below it."""
    files = []
    for path in paths:
        found = sorted(path.rglob("*.json")) if path.is_dir() else [path]
        if path.is_dir():
            found = [each for each in found if each.parent.name != COMPILER and not each.name.startswith(".")]
        if not found:
            raise InputError(f"there is no saved run under {path}: save one with --benchmark-save=NAME")
        files += found
    if len(files) > MOST_FILES:
        raise InputError(f"{len(files)} files are over the limit of {MOST_FILES}: name the recent ones")
    return files


class SavedRuns:
    def __init__(self, paths: Sequence[Path]) -> None:
        distinct: dict[object, Run] = {}  # one run can be saved twice
        for path in paths:
            stored = read_run(path)
            entries = entries_of(stored, path)
            run = Run(path.name, str(stored.get("datetime", "")), entries, stored.get("failures", {}))
            distinct.setdefault((run.saved, *(each.identity for each in entries)), run)
        self.runs = sorted(distinct.values(), key=lambda run: run.saved)
        self._judge_the_unjudged()

    @cached_property
    def by_case(self) -> dict[tuple[str, ...], dict[int, Record]]:
        """By name and conditions, and then by the run's place."""
        found: dict[tuple[str, ...], dict[int, Record]] = {}
        for place, run in enumerate(self.runs):
            for entry in run.entries:
                found.setdefault((entry.record["name"], *entry.conditions), {})[place] = entry.record
        return found

    @property
    def newest(self) -> list[Record]:
        """Without a case that has since failed its check."""
        return [
            records[max(records)]
            for (name, *_), records in self.by_case.items()
            if not any(name in run.failures for run in self.runs[max(records) + 1 :])
        ]

    def histories(self) -> list[tuple[Record, list[Point]]]:
        found = []
        for records in (each for each in self.by_case.values() if len(each) > 1):
            series = Series([Reading.of(record) for record in records.values()], 0, _TYPICAL_NOISE)
            points = [
                Point(place, math.exp(series.since(series.readings[0], reading)), reading.outcome == "slower")
                for place, reading in zip(records, series.readings, strict=True)
            ]
            found.append((records[max(records)], points))
        return found

    def _judge_the_unjudged(self) -> None:
        """A run that was saved without --benchmark-compare is judged against the oldest."""
        baseline, history = Baseline([]), History([])
        for place, run in enumerate(self.runs):
            if place and not any("verdict" in entry.record["extra_info"] for entry in run.entries):
                judge = Judge(baseline, history, Limits())
                verdicts = [judge.judge(entry.record) for entry in run.entries]
                for entry, verdict in zip(run.entries, verdicts, strict=True):
                    entry.record["extra_info"]["verdict"] = verdict.as_stored()
                self.runs[place] = Run(run.name, run.saved, run.entries, run.failures, self.runs[0].name)
            baseline.add(entry for entry in run.entries if entry.record["name"] not in baseline)
            history.add(run.entries)
