"""A run is not green if it checked nothing, never checked a user's kernel, or could not run one of its launches."""

from collections.abc import Generator
from pathlib import Path

import pytest

from quantbench.plugin.failed_cases import in_collected_order, refusal_lines
from quantbench.plugin.gating import FINISHED, gate_of
from quantbench.plugin.options import is_xdist_worker
from quantbench.plugin.simulated import untimed_case_of
from quantbench.plugin.suite import case_of, parameters_of, suite_of, uses

WAS_NOT_RUN = pytest.StashKey[bool]()  # of a case that skipped, since the simulated GPU could not run a launch
WAS_REFUSED = pytest.StashKey[bool]()  # by its kernel

_ADVICE = "Add --allow-unchecked if that is meant"


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Coverage(config), "quantbench-coverage")


class Coverage:
    """It learns from reports, since under xdist the items are in other processes."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._reports: list[pytest.TestReport] = []
        self._is_checked: dict[str, bool] = {}  # by kernel, of those from files
        self._skipped: list[bool] = []
        self._not_run: dict[str, str] = {}  # kernel -> its first such case, and why

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        case = case_of(item) or untimed_case_of(item) or getattr(parameters_of(item).get("mlp_case"), "gate_up", None)
        if case or uses(item, "gated"):
            kernel = case.kernel.name if case and not case.kernel.is_built_in else None
            vars(report)["quantbench_case"] = kernel, "compile_case" not in parameters_of(item)
            vars(report)["quantbench_refused"] = report.skipped and item.stash.get(WAS_REFUSED, False)
            if item.stash.get(WAS_NOT_RUN, False) and isinstance(report.longrepr, tuple):
                what, where = (case.kernel.name, case.id) if case else (item.name.partition("[")[0], item.name)
                cause = report.longrepr[2].removeprefix("Skipped: ")
                vars(report)["quantbench_not_run"] = what, f"In {where}, {cause}"
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "quantbench_case") and (report.when == "call" or not report.passed):
            self._reports.append(report)

    def _count(self, report: pytest.TestReport) -> None:
        if hasattr(report, "quantbench_not_run"):
            self._not_run.setdefault(*report.quantbench_not_run)
        kernel, checks_accuracy = report.quantbench_case
        was_skipped = report.skipped and report.head_line not in gate_of(self._config).run.disturbed
        self._skipped.append(was_skipped)
        if kernel:
            was_checked = report.failed or (not was_skipped and checks_accuracy)
            self._is_checked[kernel] = self._is_checked.get(kernel, False) or was_checked

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        option, suite = self._config.option, suite_of(self._config)
        if is_xdist_worker(self._config):
            return
        suite.findings.gaps[:0] = refusal_lines(self._reports)
        if option.allow_unchecked or not self._reports:
            return
        if gate_of(self._config).complaints or session.exitstatus not in FINISHED:
            return
        for report in in_collected_order(session, self._reports):
            self._count(report)
        if self._not_run:
            first = next(iter(self._not_run.values()))  # the summary of skips has the others
            suite.faults.append(f"not wholly checked: {', '.join(self._not_run)}. {first}. {_ADVICE}")
        elif unchecked := [kernel for kernel, is_checked in self._is_checked.items() if not is_checked]:
            suite.faults.append(
                f"never checked for accuracy: {', '.join(unchecked)}. Compiling alone is no check. {_ADVICE}"
            )
        elif all(self._skipped):
            suite.faults.append(f"every case skipped, so nothing was checked. {_ADVICE}")
        elif not (option.keyword or option.markexpr or option.format or option.op) and "cases" in vars(suite):
            suite.faults += self._files_without_a_case()

    def _files_without_a_case(self) -> list[str]:
        suite = suite_of(self._config)
        listed = {case.kernel.file for case in suite.cases}
        idle = {kernel.file: kernel for kernel in suite.kernels if kernel.file and kernel.file not in listed}
        return [
            f"no kernel of {Path(file).name} has a case here: {kernel.name} takes {', '.join(kernel.formats)} on "
            f"{', '.join(kernel.targets)}, so try -m {kernel.targets[0]}. {_ADVICE}"
            for file, kernel in idle.items()
        ]
