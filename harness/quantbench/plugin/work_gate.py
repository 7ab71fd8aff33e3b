"""The gate's part for a target whose GPU is not there: it compares work, and never lets that pass for times."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest

from quantbench.errors import InputError
from quantbench.kernels.targets import SIMULATED_TARGETS, target_of
from quantbench.phrases import counted
from quantbench.plugin.suite import case_of, suite_of
from quantbench.results.gate.baseline import accepted_runs, counted_cases, named_runs
from quantbench.results.gate.gone import accepted_baseline
from quantbench.results.gate.limits import read_tolerances
from quantbench.results.gate.work_judge import WorkJudge, incomparable_complaints
from quantbench.results.saved_run import read_run
from quantbench.results.work import CountedCase, WorkVerdict, simulated_device

COUNTED = pytest.StashKey[CountedCase]()  # of a test whose case was right on the simulated GPU


class WorkGate:
    def __init__(self, config: pytest.Config, storage: Path, wanted: bool | str) -> None:
        self._config, self._storage, self._wanted = config, storage, wanted
        self.judge = WorkJudge()
        self.verdicts: dict[str, WorkVerdict] = {}
        self.complaints: list[str] = []  # one for each target that cannot pass
        self.lost: list[pytest.Item] = []  # should have been timed, or have nothing else to compare
        self.notes: list[str] = []
        self.asks_only_for_work = False

    def load(self, absent: Mapping[str, Sequence[pytest.Item]]) -> None:
        """`absent` has the selected cases of each target that cannot be timed here."""
        suite = suite_of(self._config)
        self.asks_only_for_work = self._wanted in [simulated_device(target) for target in absent]
        paths = []
        for target, items in absent.items():
            uncounted = [item for item in items if not ((case := case_of(item)) and suite.simulates(case))]
            lacking = f"no {target} GPU ({suite.machine.why_not(target)})"
            elsewhere = f"Run `pytest -m {suite.machine.own_target} --benchmark-compare` here"
            if len(uncounted) == len(items):
                self.lost += items
                self.complaints.append(
                    f"{lacking}, so nothing of {target} was compared. {elsewhere}, "
                    f"or `pytest -m {target}` alone for the checks that need no GPU"
                )
                continue
            if timed := self._timed_baseline(target):
                self.lost += items
                self.complaints.append(
                    f"{lacking}, so no time was compared with {timed.parent.name}/{timed.name}: restore the GPU, "
                    f"or ask for work alone with --benchmark-compare={simulated_device(target)}"
                )
            paths += (own := self._runs_of([simulated_device(target)]))
            if not (own or timed):
                name = f" named {self._wanted!r}" if self._name else ""
                self.complaints.append(
                    f"{lacking}, and no baseline{name} of its work in {self._storage}: accept one with "
                    f"--benchmark-save=NAME. {elsewhere} for this machine's times"
                )
            elif uncounted and not timed:
                self.notes.append(f"not compared, with no GPU and no work to count: {counted(len(uncounted), 'case')}")
        if paths:
            baseline = accepted_baseline(map(read_run, dict.fromkeys(paths)), counted_cases)
            self.judge = WorkJudge(baseline, read_tolerances(self._config.option.limits, self._storage))

    def is_enough_history(self, cases: Sequence[CountedCase]) -> bool:
        """Work alone is, unless the baseline shows that the target is meant to be timed."""
        try:
            return bool(cases) and not any(map(self._timed_baseline, {case.result.target for case in cases}))
        except InputError:  # a damaged one shows that too
            return False

    def _timed_baseline(self, target: str) -> Path | None:
        """A run whose times the same command would compare, if the target's GPU were there."""
        if self._wanted == simulated_device(target):
            return None
        folders = [folder.name for folder in sorted(self._storage.glob("*-*")) if _is_of(target, folder.name)]
        runs = reversed(self._runs_of([folder for folder in folders if folder != simulated_device(target)]))
        timed = (path for path in runs if any(_is_of(target, one.conditions.device) for one in read_run(path).records))
        return next(timed, None)

    def closing_complaints(self, cases: Sequence[CountedCase], is_failing: bool) -> list[str]:
        """A run that `is_failing` has already said why."""
        if (complaints := incomparable_complaints(self.verdicts.items())) or is_failing:
            return complaints
        compared = {case.result.target for case in cases if case.verdict and case.verdict.is_compared}
        return [
            f"no work of {target} was compared, since the baseline has none of the selected cases: "
            "accept them with --benchmark-save=NAME"
            for target in SIMULATED_TARGETS
            if target not in compared and any(case.result.target == target for case in cases)
        ]

    @property
    def _name(self) -> str | None:
        """Of the one run to compare with."""
        return self._wanted if isinstance(self._wanted, str) and not self.asks_only_for_work else None

    def _runs_of(self, devices: Sequence[str]) -> list[Path]:
        if self._name is None:
            return accepted_runs(self._storage, devices)
        try:
            return named_runs(self._storage, devices, self._name)
        except InputError:
            if Path(self._name.partition("::")[0]).exists():  # a test's path, which the error explains
                raise
            return []


def _is_of(target: str, device: str | None) -> bool:
    return target_of(str(device).partition("-")[0]) == target
