"""The cases that the suite's options select, without running them."""

import io
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import pytest

from quantbench.errors import InputError
from quantbench.files.resources import BENCH, SUITE_ARGUMENTS
from quantbench.kernels.registry import Declaration
from quantbench.plugin.suite import case_of, suite_of, targets_named
from quantbench.runner.cases.case import Case
from quantbench.runner.devices import Device, Machine, cpu_device, gpu_device
from quantbench.runner.timing.timers import Timing


@dataclass(frozen=True)
class Listing:
    devices: dict[Case, Device]  # of the cases that can be timed here, in order
    cases: list[Case]  # with those that cannot
    simulated: list[Case]  # those of them whose target is simulated
    timing: Timing
    uncompared: list[str]  # a sentence for each named target of which nothing can run here


def absent_targets(markexpr: str, keyword: str) -> list[str]:
    machine = Machine(cpu_device(1), gpu_device())
    return [target for target in targets_named(markexpr, keyword) if not machine.device_for(target)]


def list_selected(arguments: Sequence[str], kernels: Sequence[Declaration]) -> Listing:
    found: list[Listing] = []

    class Lister:
        def pytest_sessionstart(self, session: pytest.Session) -> None:
            suite_of(session.config).kernels = list(kernels)

        def pytest_collection_finish(self, session: pytest.Session) -> None:
            suite = suite_of(session.config)
            cases = [case for item in session.items if (case := case_of(item)) and not case.problem.refusal()]
            absent = [target for target in suite.named_targets if not suite.machine.device_for(target)]
            absent = [target for target in absent if not cases or any(case.target == target for case in cases)]
            absent = [target for target in absent if target not in {c.target for c in cases if suite.simulates(c)}]
            reasons = [f"nothing of {target} was compared: {suite.machine.why_not(target)}" for target in absent]
            simulated = [case for case in cases if suite.simulates_target(case.target)]
            devices = {case: device for case in cases if (device := suite.machine.device_for(case.target))}
            found.append(Listing(devices, cases, simulated, suite.timing, reasons))

    fixed = [*SUITE_ARGUMENTS, "-p", "no:cacheprovider", "--assert=plain", "--collect-only", "-qq"]
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(printed):
        status = pytest.main([*fixed, str(BENCH / "test_kernels.py"), *arguments], plugins=[Lister()])
    if status == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        lines = printed.getvalue().strip().splitlines()
        raise InputError(
            next((line for line in lines if line.startswith("ERROR: ")), lines[-1]).removeprefix("ERROR: ")
        )
    return found[0]
