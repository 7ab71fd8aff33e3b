"""What a person sees: progress, the tables, what was not timed and why, and the gate's word."""

import re
from collections import Counter, defaultdict
from collections.abc import Generator
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest

from quantbench.cases.matrix import able_kernels
from quantbench.errors import InputError
from quantbench.kernels.registry import load_kernels
from quantbench.offline.small_cases import SmallCase
from quantbench.phrases import counted
from quantbench.plugin.gating import Gate, gate_of
from quantbench.plugin.offline import checks_of, offline_case_of
from quantbench.plugin.sections import show
from quantbench.plugin.suite import case_of, suite_of
from quantbench.plugin.vanished import vanished_cases
from quantbench.records.record import kernel_records
from quantbench.report.attribution_table import attribution_sheets
from quantbench.report.callable_table import callable_sheets
from quantbench.report.case_table import case_sheets
from quantbench.report.sheet import MOST_LISTED, Sheet, listing
from quantbench.report.step_table import step_sheets
from quantbench.report.sweep_table import sweep_sheets
from quantbench.report.verdict_table import verdict_sheets


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Terminal(config), "quantbench-terminal")


class Terminal:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._heading = ""
        self._started = 0
        self._skipped: dict[str, Counter[str]] = defaultdict(Counter)  # reason -> kernel -> cases

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """A line for each layer, which pytest's dots then follow."""
        self._started += 1
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter is None or self._config.option.verbose > 0 or not (heading := _heading(item)):
            return
        if heading != self._heading and not item.get_closest_marker("skip"):
            self._heading = heading
            capture = self._config.pluginmanager.get_plugin("capturemanager")
            with capture.global_and_fixture_disabled() if capture else nullcontext():
                reporter.write(f"\n[{self._started}/{len(item.session.items)}] {heading} ", flush=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if (case := case_of(item) or offline_case_of(item)) and report.skipped and isinstance(report.longrepr, tuple):
            self._skipped[report.longrepr[2].removeprefix("Skipped: ")][case.kernel.name] += 1
        return report

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        gate = gate_of(self._config)
        timed = kernel_records(gate.records)
        tables = case_sheets(timed) + sweep_sheets(timed) + step_sheets(timed) + attribution_sheets(timed)
        show(terminalreporter, "quantbench", tables + callable_sheets(gate.records))
        show(terminalreporter, "compiled and interpreted", checks_of(self._config).sheets(timed))
        left_out = self._left_out_lines() if timed else []
        show(terminalreporter, "skipped", [Sheet(notes=self._skip_lines() + left_out + self._absent_lines())])
        show(terminalreporter, "checkpoints", [Sheet(notes=self._checkpoint_lines())])
        saved = [f"saved {path}" for path in gate.saved]
        show(terminalreporter, "baseline", [*self._verdict_sheets(gate), Sheet(notes=gate.notes + saved)])

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        # Last of all, below pytest's own count, which may well say that every test passed.
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        for complaint in gate_of(self._config).complaints if reporter else ():
            self._config.get_terminal_writer().line(f"ERROR: {complaint}", red=True, bold=True)

    def _skip_lines(self) -> list[str]:
        return [
            f"{counted(kernels.total(), 'case')} of {', '.join(kernels)}: {reason}"
            for reason, kernels in self._skipped.items()
        ]

    def _checkpoint_lines(self) -> list[str]:
        lines = []
        for model in vars(suite_of(self._config)).get("models", ()):
            with suppress(InputError):  # a tensor that cannot be read has failed its cases
                lines += model.notes()
        return lines

    def _absent_lines(self) -> list[str]:
        """The built-in kernels that the user may be looking for in vain."""
        suite = suite_of(self._config)
        if "kernels" not in vars(suite):
            return []
        words = set(re.findall(r"\w+", self._config.option.keyword))
        files = {kernel.name: Path(kernel.file).name for kernel in suite.kernels if kernel.file}
        lines = []
        for kernel in load_kernels():
            if kernel.name in files:
                lines.append(f"the built-in {kernel.name} is left out: {files[kernel.name]} has a kernel of that name")
            elif kernel.backend.is_absent and any(map(kernel.name.startswith, words)):
                lines.append(f"{kernel.name} has no cases, since {kernel.backend.packages[0]} is not installed")
        return list(dict.fromkeys(lines))

    def _left_out_lines(self) -> list[str]:
        suite = suite_of(self._config)
        listed = {(case.target, case.problem, case.kernel) for case in suite.cases}
        left_out = dict.fromkeys(
            kernel
            for target, problem in dict.fromkeys((case.target, case.problem) for case in suite.cases)
            for kernel in able_kernels(target, problem, suite.kernels)
            if (target, problem, kernel) not in listed and not kernel.backend.is_absent
        )
        if self._config.option.keyword:
            return []
        names = {
            "slow, and left out on large layers": [kernel.name for kernel in left_out if not kernel.backend.is_opt_in],
            "left out": [kernel.name for kernel in left_out if kernel.backend.is_opt_in],
        }
        return [f"{how} unless -k names them: {', '.join(dict.fromkeys(own))}" for how, own in names.items() if own]

    def _verdict_sheets(self, gate: Gate) -> list[Sheet]:
        if not gate.verdicts:
            return []
        sheets = verdict_sheets(gate.verdicts, gate.records, MOST_LISTED)
        if kernel_records(gate.records):
            vanished = vanished_cases(gate.baseline, suite_of(self._config).selection, suite_of(self._config).cases)
            sheets += [
                each
                for what, names in vanished.items()
                for each in listing(f"in the baseline, but {what} is gone:", names)
            ]
        return sheets


def _heading(item: pytest.Item) -> str | None:
    if not (case := case_of(item) or offline_case_of(item)):
        return None
    if isinstance(case, SmallCase):
        return f"{case.target} interpreting {case.kernel.name}"
    problem, verb = case.problem, "" if case_of(item) else " compiling"
    return f"{case.target}{verb} {problem.model.name} tp{problem.world} {problem.site.key}"
