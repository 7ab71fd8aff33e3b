"""What the simulated GPU found, and the cases of bench/test_triton.py, which only it runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import pytest

from quantbench.errors import InputError, KernelFault, NotSimulated, Unsupported
from quantbench.kernels.targets import CPU
from quantbench.operations.probe import PREFILL_SIZES
from quantbench.phrases import counted
from quantbench.plugin.failures import evidence_path
from quantbench.plugin.gating import gate_of
from quantbench.plugin.suite import Suite, parameters_of, suite_of
from quantbench.report.compiler_table import CompiledCase, compiler_sheet
from quantbench.report.sheet import Sheet
from quantbench.report.simulation_table import SimulatedCase, simulation_sheets
from quantbench.results.record import Record, grouped
from quantbench.runner.cases.case import Case
from quantbench.runner.simulated.requests import Simulation
from quantbench.runner.simulated.small_cases import SmallCase, SmallChecks, list_small_cases
from quantbench.runner.simulated.stored_figures import compiler_changes, figures_path, read_figures, update_figures
from quantbench.simulator.compiler_figures import faults, spill_faults

_CHECKS = pytest.StashKey["SimulatedChecks"]()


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
UNTIMED_CASES: dict[str, Callable[[Suite], Sequence[Case]]] = {
    "compile_case": _compile_cases,
    "small_case": lambda suite: list_small_cases(_compile_cases(suite)),
}


def untimed_case_of(item: pytest.Item) -> Case | None:
    found = (parameters_of(item).get(name) for name in UNTIMED_CASES)
    return next((case for case in found if isinstance(case, Case)), None)


def checks_of(config: pytest.Config) -> "SimulatedChecks":
    return config.stash[_CHECKS]


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_CHECKS] = SimulatedChecks(config)
    config.pluginmanager.register(config.stash[_CHECKS], "quantbench-simulated")


@pytest.fixture
def simulator(request: pytest.FixtureRequest) -> "SimulatedChecks":
    checks = checks_of(request.config)
    checks.item = request.node
    return checks


class SimulatedChecks:
    item: pytest.Item  # in hand, if it has the fixture

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._at_prefill: dict[object, list[str]] = {}
        self._stored = cache(lambda build: read_figures(self._path(build)))  # as they were before this run

    @property
    def _compiled(self) -> dict[Build, list[CompiledCase]]:
        compiled = suite_of(self._config).findings.compiled
        return grouped(compiled, lambda one: Build(one.target, one.version, one.compiler))

    @property
    def _simulated(self) -> list[SimulatedCase]:
        return suite_of(self._config).findings.simulated

    def compile(self, case: Case) -> None:
        compiled = suite_of(self._config).simulator.compile(case)
        build = Build(case.target, compiled.version, compiled.compiler)
        launches, stored = compiled.figures, self._stored(build).get(case.id)
        found, spills = faults(launches, case.target, case.kernel.mma.get(case.target)), []
        if case.kernel.is_built_in:
            found += spill_faults(launches, [])
        elif stored:
            spills = spill_faults(launches, stored)
        found += self._faults_at_prefill(case)
        names, figures = (case.id, case.kernel, case.rows, *build), (launches, compiled.dropped_configs)
        outcome = CompiledCase(*names, *figures, passed=not (found or spills), is_sound=not found)
        suite_of(self._config).findings.compiled.append(outcome)
        if found or spills:
            raise KernelFault("\n".join(found + spills))

    def _faults_at_prefill(self, case: Case) -> list[str]:
        """Once for each kernel and format. Larger tiles may not fit, whichever M was selected."""
        key, batch = (case.target, case.kernel, case.problem.settings), max(PREFILL_SIZES)
        if key not in self._at_prefill and case.operation.is_prefill(batch):
            try:
                launches = suite_of(self._config).simulator.compile(replace(case, batch=batch)).figures
                found = faults(launches, case.target, None)
            except Unsupported:
                found = []
            except KernelFault as fault:
                found = [str(fault)]
            self._at_prefill[key] = [
                f"at M={batch}, which is compiled beside the selected sizes: {one}" for one in found
            ]
        return self._at_prefill.get(key, [])

    def check(self, case: SmallCase) -> None:
        with self.noting(self.item, case) as passed:
            passed += self._small_checks.check(case, evidence_path(self.item))

    def noting(self, item: pytest.Item, case: Case) -> AbstractContextManager[list[Simulation]]:
        is_small = isinstance(case, SmallCase)
        form = case.operation.synthetic_request(case.problem) if is_small else case.problem.request
        return self.noting_as(
            SimulatedCase(item.name, case.target, case.kernel.name, case.kernel.label, form, is_small)
        )

    @contextmanager
    def noting_as(self, noted: SimulatedCase) -> Iterator[list[Simulation]]:
        """For the summary. The block adds what passed to the list."""
        passed: list[Simulation] = []
        self._simulated.append(noted)
        try:
            yield passed
        except (Unsupported, pytest.skip.Exception) as refusal:
            noted.outcome = "not run" if isinstance(refusal, NotSimulated) else "refused"
            raise
        noted.outcome, noted.rel_error = "passed", max(simulation.rel_error for simulation in passed)
        for simulation in passed:
            noted.lines.merge(simulation.lines)

    def sheets(self, timed: Sequence[Record]) -> list[Sheet]:
        sheets = []
        targets = [build.target for build in self._compiled] + [case.target for case in self._simulated]
        for target in dict.fromkeys(targets):
            builds = {build: own for build, own in self._compiled.items() if build.target == target}
            for build, own in builds.items():
                title = f"Compiled for {target} by {build.compiler} {build.version}"
                sheets.append(compiler_sheet(title, own, self._stored(build), self._path(build).name))
            simulated = [case for case in self._simulated if case.target == target]
            sheets += simulation_sheets(target, simulated, self._config.invocation_params.dir)
            compiled = {one.kernel.name for own in builds.values() for one in own if one.passed}
            passed = {case.kernel for case in simulated if case.outcome == "passed"}
            failed = {case.kernel for case in simulated if case.outcome == "failed"}
            with_times = {record.result.kernel for record in timed if record.result.target == target}
            counts = f"{len(passed - failed)} simulated, {len(with_times)} timed"
            sheets.append(Sheet(f"{target}: {counted(len(compiled), 'kernel')} compiled, {counts}"))
        return sheets

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        gate = gate_of(self._config)
        for build, compiled in self._compiled.items():
            stored = self._stored(build)
            known = ((one.target, one.kernel, stored[one.id], one.launches) for one in compiled if one.id in stored)
            gate.compiler_changes += compiler_changes(known)
            sound = {one.id: one.launches for one in compiled if one.is_sound}
            if sound and gate.is_accepting and gate.has_run_to_the_end(session):
                try:
                    update_figures(self._path(build), sound)
                    gate.saved.append(self._path(build))
                except InputError as error:
                    gate.complaints.append(str(error))

    @cached_property
    def _small_checks(self) -> SmallChecks:
        return SmallChecks(suite_of(self._config).simulator)

    def _path(self, build: Build) -> Path:
        return figures_path(gate_of(self._config).storage, *build)
