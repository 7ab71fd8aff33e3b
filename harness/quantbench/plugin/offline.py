"""The cases of bench/test_triton.py, which compile and interpret a target's kernels and need no GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

import pytest

from quantbench.cases.matrix import Case
from quantbench.errors import InputError, KernelFault
from quantbench.formats.schemes import nearest_request
from quantbench.kernels.registry import Kernel
from quantbench.offline.client import Offline, triton_version
from quantbench.offline.figures import Figures, faults, figures_path, read_figures, update_figures
from quantbench.offline.shapes import SMALL_SHAPES, SmallShape
from quantbench.plugin.gating import gate_of
from quantbench.plugin.suite import Suite, parameters_of, suite_of
from quantbench.report.compiler_table import Compiled, changes, compiler_table, interpreter_table
from quantbench.report.text import counted
from quantbench.targets import CPU

_CHECKS = pytest.StashKey["OfflineChecks"]()


@dataclass(frozen=True)
class SmallCase:
    target: str
    kernel: Kernel
    request: str
    shape: SmallShape

    @property
    def id(self) -> str:
        return f"{self.target}-{self.shape}-{self.request}-{self.kernel.name}"


def _compile_cases(suite: Suite) -> list[Case]:
    # Whether somebody else's kernel uses Triton shows only when it is run.
    return [
        case
        for case in (suite.cases if suite.named_targets else [])
        if case.target != CPU and case.target in suite.named_targets and not case.problem.refusal()
        if case.kernel.name.startswith("triton_") or not case.kernel.is_built_in
    ]


def _small_cases(suite: Suite) -> list[SmallCase]:
    def request(case: Case) -> str:
        stored = case.problem.site.stored
        return case.problem.request if stored is None else nearest_request(stored)

    kinds = dict.fromkeys((case.target, case.kernel, request(case)) for case in _compile_cases(suite))
    return [SmallCase(target, kernel, name, shape) for (target, kernel, name), shape in product(kinds, SMALL_SHAPES)]


# A test's parameter -> its cases
OFFLINE_CASES: dict[str, Callable[[Suite], Sequence[Case | SmallCase]]] = {
    "compile_case": _compile_cases,
    "small_case": _small_cases,
}


def offline_case_of(item: pytest.Item) -> Case | SmallCase | None:
    found = (parameters_of(item).get(name) for name in OFFLINE_CASES)
    return next((case for case in found if isinstance(case, Case | SmallCase)), None)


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
        self._errors[case] = self._workers.interpret(case.kernel.name, case.target, case.request, case.shape)

    def summary(self, timed: Sequence[tuple[str, str]]) -> list[str]:
        """`timed` holds the target and kernel of each timed case."""
        lines = []
        for target in dict.fromkeys([*self._compiled, *(case.target for case in self._errors)]):
            compiled = self._compiled.get(target, [])
            errors = [(c.kernel.name, c.request, error) for c, error in self._errors.items() if c.target == target]
            if compiled:
                lines += ["", f"Compiled for {target} by Triton {triton_version()}", *compiler_table(compiled)]
                lines += changes(compiled, self._stored[target], self._path(target).name)
            if errors:
                lines += ["", f"Interpreted for {target}, on small and ragged shapes", *interpreter_table(errors)]
            counts = (
                len({each.kernel for each in compiled if each.passed}),
                len({kernel for kernel, _, _ in errors}),
                len({kernel for where, kernel in timed if where == target}),
            )
            lines += [
                "",
                f"{target}: {counted(counts[0], 'kernel')} compiled, {counts[1]} interpreted, {counts[2]} timed",
            ]
        return lines

    def pytest_sessionfinish(self) -> None:
        if "_workers" in vars(self):
            self._workers.close()
        gate = gate_of(self._config)
        for target, compiled in self._compiled.items() if gate.is_accepting else ():
            try:
                if sound := {each.id: each.launches for each in compiled if each.passed}:
                    update_figures(self._path(target), sound)
                    gate.saved.append(self._path(target))
            except InputError as error:
                gate.complaints.append(str(error))

    @cached_property
    def _workers(self) -> Offline:
        return Offline(suite_of(self._config).kernel_files)

    def _path(self, target: str) -> Path:
        return figures_path(gate_of(self._config).storage, target, triton_version())
