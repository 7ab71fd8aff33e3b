"""The cases of bench/test_triton.py, which compile and interpret a target's kernels and need no GPU."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import pytest

from quantbench.errors import InputError, KernelFault, Unsupported
from quantbench.kernels.targets import CPU
from quantbench.phrases import counted
from quantbench.plugin.failures import evidence_path
from quantbench.plugin.gating import gate_of
from quantbench.plugin.suite import Suite, parameters_of, suite_of
from quantbench.report.compiler_table import CompiledCase, compiler_sheet, interpreter_sheet
from quantbench.report.sheet import Sheet
from quantbench.results.record import Record
from quantbench.runner.cases.case import Case
from quantbench.runner.offline.small_cases import SmallCase, SmallChecks, list_small_cases
from quantbench.runner.offline.stored_figures import compiler_changes, figures_path, read_figures, update_figures
from quantbench.simulator.compiler_figures import Figures, faults, spill_faults

_CHECKS = pytest.StashKey["OfflineChecks"]()


class Build(NamedTuple):
    """What one file of figures is for."""

    target: str
    version: str
    compiler: str


def _compile_cases(suite: Suite) -> list[Case]:
    return [
        case
        for case in (suite.cases if suite.named_targets else [])
        if case.target != CPU and case.target in suite.named_targets
        if case.kernel.backend.compiler and not case.problem.refusal()
    ]


# A test's parameter -> its cases
OFFLINE_CASES: dict[str, Callable[[Suite], Sequence[Case]]] = {
    "compile_case": _compile_cases,
    "small_case": lambda suite: list_small_cases(_compile_cases(suite)),
}


def offline_case_of(item: pytest.Item) -> Case | None:
    found = (parameters_of(item).get(name) for name in OFFLINE_CASES)
    return next((case for case in found if isinstance(case, Case)), None)


def checks_of(config: pytest.Config) -> "OfflineChecks":
    return config.stash[_CHECKS]


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_CHECKS] = OfflineChecks(config)
    config.pluginmanager.register(config.stash[_CHECKS], "quantbench-offline")


@pytest.fixture
def offline(request: pytest.FixtureRequest) -> "OfflineChecks":
    checks = checks_of(request.config)
    checks.evidence = evidence_path(request.node)
    return checks


class OfflineChecks:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.evidence: str | None = None  # for the case in hand
        self._compiled: dict[Build, list[CompiledCase]] = {}
        self._interpreted: dict[SmallCase, float | str] = {}
        self._stored: dict[Build, dict[str, list[Figures]]] = {}  # as they were before this run

    def compile(self, case: Case) -> None:
        compiled = suite_of(self._config).offline_workers.compile(case)
        build = Build(case.target, compiled.version, compiled.compiler)
        if build not in self._stored:
            self._stored[build] = read_figures(self._path(build))
        launches, stored = compiled.figures, self._stored[build].get(case.id)
        found, spills = faults(launches, case.target, case.kernel.mma.get(case.target)), []
        if case.kernel.is_built_in:
            found += spill_faults(launches, [])
        elif stored:
            spills = spill_faults(launches, stored)
        outcome = CompiledCase(
            case, launches, compiled.dropped_configs, passed=not (found or spills), is_sound=not found
        )
        self._compiled.setdefault(build, []).append(outcome)
        if found or spills:
            raise KernelFault("\n".join(found + spills))

    def interpret(self, case: SmallCase) -> None:
        try:
            self._interpreted[case] = self._small_checks.check(case, self.evidence)
        except Exception as error:
            self._interpreted[case] = "skipped" if isinstance(error, Unsupported) else "failed"
            raise

    def sheets(self, timed: Sequence[Record]) -> list[Sheet]:
        sheets = []
        targets = [build.target for build in self._compiled] + [case.target for case in self._interpreted]
        for target in dict.fromkeys(targets):
            builds = {build: own for build, own in self._compiled.items() if build.target == target}
            for build, own in builds.items():
                title = f"Compiled for {target} by {build.compiler} {build.version}"
                sheets.append(compiler_sheet(title, own, self._stored[build], self._path(build).name))
            compiled = [outcome for own in builds.values() for outcome in own]
            if outcomes := {case: outcome for case, outcome in self._interpreted.items() if case.target == target}:
                sheets.append(interpreter_sheet(f"Interpreted for {target}, on small and ragged shapes", outcomes))
            wrong = {case.kernel.name for case, outcome in outcomes.items() if outcome == "failed"}
            counts = (
                len({one.case.kernel.name for one in compiled if one.passed}),
                len({case.kernel.name for case, outcome in outcomes.items() if outcome != "skipped"} - wrong),
                len({record.result.kernel for record in timed if record.result.target == target}),
            )
            sheets.append(
                Sheet(f"{target}: {counted(counts[0], 'kernel')} compiled, {counts[1]} interpreted, {counts[2]} timed")
            )
        return sheets

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        gate = gate_of(self._config)
        for build, compiled in self._compiled.items():
            stored = self._stored[build]
            known = ((one.case, stored[one.case.id], one.launches) for one in compiled if one.case.id in stored)
            gate.compiler_changes = (gate.compiler_changes or []) + compiler_changes(known)
            sound = {one.case.id: one.launches for one in compiled if one.is_sound}
            if sound and gate.is_accepting and gate.has_run_to_the_end(session):
                try:
                    update_figures(self._path(build), sound)
                    gate.saved.append(self._path(build))
                except InputError as error:
                    gate.complaints.append(str(error))

    @cached_property
    def _small_checks(self) -> SmallChecks:
        return SmallChecks(suite_of(self._config).offline_workers)

    def _path(self, build: Build) -> Path:
        return figures_path(gate_of(self._config).storage, *build)
