"""What a person sees: progress, the tables, what was not timed and why, and last the conclusion."""

import re
import shlex
from collections.abc import Generator
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest

from quantbench.errors import InputError
from quantbench.kernels.registry import load_kernels
from quantbench.phrases import counted
from quantbench.plugin.failed_cases import failure_sheet, only_first_failures
from quantbench.plugin.gating import Gate, gate_of
from quantbench.plugin.sections import count_lines, fitted, is_verbose, show
from quantbench.plugin.simulated import checks_of, untimed_case_of
from quantbench.plugin.simulated_callables import callable_case, simulated_gpu_of
from quantbench.plugin.suite import case_of, suite_of
from quantbench.report.attribution_table import attribution_sheets
from quantbench.report.callable_table import callable_sheets
from quantbench.report.case_table import case_sheets
from quantbench.report.comment import caveat_sheets
from quantbench.report.conclusion import accuracy_advice, best_kernels, conclusion_sheets, headlines, own_layer_sheets
from quantbench.report.sheet import Sheet, listing
from quantbench.report.step_table import operation_step_sheets
from quantbench.report.sweep_table import sweep_sheets
from quantbench.report.verdict_table import gone_sheets, verdict_sheets
from quantbench.report.work_table import operator_sheets, stale_work_sheets, work_sheets, work_verdict_sheets
from quantbench.results.failures import FailedKernels, left_out_notes, trusted
from quantbench.results.record import Record, grouped, kernel_records
from quantbench.results.saved_run import COMPILER, write_run
from quantbench.runner.cases.matrix import able_kernels
from quantbench.runner.simulated.small_cases import SmallCase

_MOST_CASES_WITH_ROWS = 40
_CONCLUSION_LINES, _LEAST_VERDICT_LINES, _SWEEP_LINES, _CHECK_LINES, _WORK_LINES = 49, 14, 16, 48, 32
_MOST_HEADLINES = 3


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Terminal(config), "quantbench-terminal")


class Terminal:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._heading = ""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """A line for each layer, which pytest's dots then follow."""
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter is None or self._config.option.verbose > 0 or not (heading := _heading(item)):
            return
        if heading != self._heading and not item.get_closest_marker("skip"):
            self._heading = heading
            capture = self._config.pluginmanager.get_plugin("capturemanager")
            with capture.global_and_fixture_disabled() if capture else nullcontext():
                reporter.write(f"\n[{gate_of(self._config).started}/{len(item.session.items)}] {heading} ", flush=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        case = case_of(item) or untimed_case_of(item)
        if (case or simulated_gpu_of(item)) and report.skipped and isinstance(report.longrepr, tuple):
            reason = report.longrepr[2].removeprefix("Skipped: ")
            kernel = case.kernel.name if case else callable_case(item).kernel
            suite_of(self._config).findings.skips.append((reason, kernel))
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_report_header(self) -> Generator[None, list[object], list[object]]:
        # pytest-benchmark's line names a timer and a warm-up that no case of ours uses.
        return [lines for lines in (yield) if not str(lines).startswith("benchmark: ")]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None]:
        """Around pytest's own, so that the conclusion comes last."""
        with nullcontext() if is_verbose(self._config) else only_first_failures(terminalreporter):
            yield
        gate = gate_of(self._config)
        timed = kernel_records(gate.run.records)
        has_rows = is_verbose(self._config) or len(timed) <= _MOST_CASES_WITH_ROWS
        cases = self._case_sheets(timed, gate.failed_kernels, has_rows)
        show(terminalreporter, "cases", cases + callable_sheets(gate.run.records))
        checks = checks_of(self._config).sheets(timed)
        checks = checks if is_verbose(self._config) else fitted(checks, _CHECK_LINES)
        show(terminalreporter, "compiled and simulated", checks)
        work = work_sheets(gate.run.counted, is_verbose(self._config)) + operator_sheets(gate.run.counted)
        show(terminalreporter, "work", work if is_verbose(self._config) else fitted(work, _WORK_LINES))
        left_out = self._left_out_lines() if timed and not self._config.option.keyword else []
        show(terminalreporter, "skipped", [Sheet(notes=self._skip_lines() + left_out + self._absent_lines())])
        show(terminalreporter, "checkpoints", [Sheet(notes=self._checkpoint_lines())])
        show(terminalreporter, "quantbench", self._conclusion(terminalreporter, gate, timed, has_rows))

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        # Last of all, below pytest's own count, which may well say that every test passed.
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        for complaint in gate_of(self._config).complaints if reporter else ():
            self._config.get_terminal_writer().line(f"ERROR: {complaint}", red=True, bold=True)

    def _case_sheets(self, records: list[Record], failed: FailedKernels, has_rows: bool) -> list[Sheet]:
        timed = trusted(records, failed)
        if is_verbose(self._config):
            sums = sweep_sheets(timed) + operation_step_sheets(timed) + attribution_sheets(timed)
            return case_sheets(records, failed) + sums
        if has_rows:
            # The conclusion has the steps of the best kernels.
            steps = operation_step_sheets(timed) if len(best_kernels(timed)) < len(timed) else []
            return case_sheets(records, failed) + fitted(sweep_sheets(timed) + steps, _SWEEP_LINES)
        return fitted(sweep_sheets(timed) + own_layer_sheets(timed), _SWEEP_LINES)

    def _conclusion(
        self, reporter: pytest.TerminalReporter, gate: Gate, records: list[Record], has_rows: bool
    ) -> list[Sheet]:
        """The verdict or the failures, the step table, and where the rest is."""
        timed, left_out = trusted(records, gate.failed_kernels), left_out_notes(records, gate.failed_kernels)
        saved = [f"saved {path}" for path in gate.saved]
        ending = Sheet(notes=headlines(timed)[:_MOST_HEADLINES] + accuracy_advice(timed) + saved)
        if not has_rows:
            ending.verbatim = self._command_for_rows(gate)
            ending.notes.append("-v prints the row of every case" + (", and so does:" if ending.verbatim else "."))
        findings = suite_of(self._config).findings
        caveats = caveat_sheets(findings.hazards, findings.gaps)
        verdict = [failure_sheet(reporter, gate.judged), *caveats, *self._verdict_sheets(gate)]
        warnings, steps = Sheet(notes=gate.notes + left_out[:_MOST_HEADLINES]), conclusion_sheets(timed)
        if not is_verbose(self._config):
            room = _CONCLUSION_LINES - count_lines([warnings, ending]) - 2
            verdict = fitted(verdict, max(room - count_lines(steps), _LEAST_VERDICT_LINES))
            if count_lines(steps) > (room := room - count_lines(verdict)):
                steps = fitted(conclusion_sheets(timed, is_brief=True), room)
        return [*verdict, warnings, *steps, ending]

    def _command_for_rows(self, gate: Gate) -> list[str]:
        """A long run that nobody asked to save is kept in pytest's cache, so that seeing its rows needs no second."""
        path = next((path for path in gate.saved if path.parent.name != COMPILER), None)
        if path is None and (cache := getattr(self._config, "cache", None)):
            with suppress(InputError, OSError):
                path = write_run(cache.mkdir("quantbench") / "last-run.json", gate.as_run())
        if path is None:
            return []
        here = self._config.invocation_params.dir
        shown = shlex.quote(str(path.relative_to(here) if path.is_relative_to(here) else path))
        return [f"quantbench report {shown}"]

    def _skip_lines(self) -> list[str]:
        return [
            f"{counted(len(skips), 'case')} of {', '.join(dict.fromkeys(kernel for _, kernel in skips))}: {reason}"
            for reason, skips in grouped(suite_of(self._config).findings.skips, lambda skip: skip[0]).items()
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
        names = {
            "slow, and left out on large layers": [kernel.name for kernel in left_out if not kernel.backend.is_opt_in],
            "left out": [kernel.name for kernel in left_out if kernel.backend.is_opt_in],
        }
        return [f"{how} unless -k names them: {', '.join(dict.fromkeys(own))}" for how, own in names.items() if own]

    def _verdict_sheets(self, gate: Gate) -> list[Sheet]:
        if not gate.judged:
            return []
        unasked = listing("in the baseline, but not compared, since -k does not name their kernel:", gate.unasked)
        timed = verdict_sheets(gate.verdicts, gate.run.records) if gate.verdicts else []
        work = work_verdict_sheets(gate.work.verdicts) + stale_work_sheets(gate.work.verdicts)
        return timed + work + gone_sheets(gate.gone) + unasked


def _heading(item: pytest.Item) -> str | None:
    if case := case_of(item):
        return f"{case.target} {case.problem.model.name} tp{case.problem.world} {case.problem.site.key}"
    if case := untimed_case_of(item):
        return f"{case.target} {'small cases' if isinstance(case, SmallCase) else 'compiling'}"
    return None
