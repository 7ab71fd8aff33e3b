"""The cases of bench/test_triton.py, which compile and interpret a target's kernels and need no GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest

from quantbench.cases.case import Case
from quantbench.checkpoints.model import open_model
from quantbench.errors import InputError, KernelFault
from quantbench.offline.client import OfflineWorkers, triton_version
from quantbench.offline.figures import Figures, faults, figures_path, read_figures, update_figures
from quantbench.operations.operation import Problem, SmallProblem
from quantbench.phrases import counted
from quantbench.plugin.gating import gate_of
from quantbench.plugin.suite import Suite, parameters_of, suite_of
from quantbench.records.record import Record
from quantbench.report.compiler_table import Compiled, changes, compiler_sheet, interpreter_sheet
from quantbench.report.sheet import Sheet
from quantbench.targets import CPU

_CHECKS = pytest.StashKey["OfflineChecks"]()


@dataclass(frozen=True)
class SmallCase(Case):
    label: str

    @classmethod
    def like(cls, case: Case, small: SmallProblem) -> "SmallCase":
        operation, model = case.operation, open_model(small.model)
        problem = Problem(operation, model, 1, operation.sites(model)[0], operation.synthetic_request(case.problem))
        return cls(case.target, problem, case.kernel, small.batch, small.label)

    @property
    def stem(self) -> str:
        return f"{self.target}-{self.label}-{self.problem.request}"


def _compile_cases(suite: Suite) -> list[Case]:
    return [
        case
        for case in (suite.cases if suite.named_targets else [])
        if case.target != CPU and case.target in suite.named_targets
        if case.kernel.backend.compiler and not case.problem.refusal()
    ]


def _small_cases(suite: Suite) -> list[SmallCase]:
    kinds = {(c.target, c.kernel, c.operation.synthetic_request(c.problem)): c for c in _compile_cases(suite)}
    return [SmallCase.like(case, small) for case in kinds.values() for small in case.operation.small_problems]


# A test's parameter -> its cases
OFFLINE_CASES: dict[str, Callable[[Suite], Sequence[Case]]] = {
    "compile_case": _compile_cases,
    "small_case": _small_cases,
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
    return checks_of(request.config)


class OfflineChecks:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._compiled: dict[str, list[Compiled]] = {}  # by target
        self._errors: dict[SmallCase, float] = {}
        self._stored: dict[str, dict[str, list[Figures]]] = {}  # by target, as they were before this run

    def compile(self, case: Case) -> None:
        if case.target not in self._stored:
            self._stored[case.target] = read_figures(self._path(case.target))
        launches = self._workers.compile(case)
        found = faults(launches, case.target, case.kernel.mma.get(case.target))
        compiled = Compiled(case.id, case.kernel.name, case.rows, launches, passed=not found)
        self._compiled.setdefault(case.target, []).append(compiled)
        if found:
            raise KernelFault("\n".join(found))

    def interpret(self, case: SmallCase) -> None:
        self._errors[case] = self._workers.interpret(case)

    def sheets(self, timed: Sequence[Record]) -> list[Sheet]:
        sheets = []
        for target in dict.fromkeys([*self._compiled, *(case.target for case in self._errors)]):
            compiled = self._compiled.get(target, [])
            errors = [
                (c.kernel.name, c.problem.request, error) for c, error in self._errors.items() if c.target == target
            ]
            if compiled:
                notes = changes(compiled, self._stored[target], self._path(target).name)
                sheets.append(compiler_sheet(f"Compiled for {target} by Triton {triton_version()}", compiled, notes))
            if errors:
                sheets.append(interpreter_sheet(f"Interpreted for {target}, on small and ragged shapes", errors))
            counts = (
                len({each.kernel for each in compiled if each.passed}),
                len({kernel for kernel, _, _ in errors}),
                len({record.result.kernel for record in timed if record.result.target == target}),
            )
            sheets.append(
                Sheet(f"{target}: {counted(counts[0], 'kernel')} compiled, {counts[1]} interpreted, {counts[2]} timed")
            )
        return sheets

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        if exitstatus == pytest.ExitCode.INTERRUPTED:
            return
        gate = gate_of(self._config)
        for target, compiled in self._compiled.items() if gate.is_accepting else ():
            try:
                if sound := {each.id: each.launches for each in compiled if each.passed}:
                    update_figures(self._path(target), sound)
                    gate.saved.append(self._path(target))
            except InputError as error:
                gate.complaints.append(str(error))

    @cached_property
    def _workers(self) -> OfflineWorkers:
        workers = OfflineWorkers(suite_of(self._config).kernel_files, self._config.option.case_timeout)
        self._config.add_cleanup(workers.close)
        return workers

    def _path(self, target: str) -> Path:
        return figures_path(gate_of(self._config).storage, target, triton_version())
