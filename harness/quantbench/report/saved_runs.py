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
    notes: list[str]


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
            run = Run(
                path.name, str(stored.get("datetime", "")), entries, stored.get("failures", {}), stored.get("notes", [])
            )
            distinct.setdefault((run.saved, *run.failures, *(each.identity for each in entries)), run)
        self.runs = sorted(distinct.values(), key=lambda run: run.saved)
        self.notes = [str(note) for run in self.runs for note in run.notes]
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

    @property
    def failures(self) -> dict[str, str]:
        """Those that no later run has put right."""
        found: dict[str, str] = {}
        company: dict[str, set[str]] = {}  # a check that has no time is put right by a later run of the same cases
        for run in self.runs:
            timed = {entry.record["name"] for entry in run.entries}
            found = {name: how for name, how in found.items() if not company[name] & timed} | run.failures
            company |= {name: {name} if name.startswith("test_linear[") else {name, *timed} for name in run.failures}
        return found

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
        """A case that was saved without --benchmark-compare is judged against its oldest run."""
        baseline, history = Baseline([]), History([])
        last_base = {}
        for run in self.runs:
            judge, firsts = Judge(baseline, history, Limits()), []
            for entry in run.entries:
                name, info = entry.record["name"], entry.record["extra_info"]
                oldest = baseline.find(name, info)
                last_base[name, entry.conditions] = ""
                if oldest is None or oldest.conditions != entry.conditions:
                    firsts.append(entry)
                elif "verdict" not in info:
                    info["verdict"] = judge.judge(entry.record).as_stored()
                    last_base[name, entry.conditions] = f"{run.name} is judged against an older run, {oldest.source}"
            baseline.add(firsts)
            history.add(run.entries)
        self.notes += filter(None, dict.fromkeys(last_base.values()))
