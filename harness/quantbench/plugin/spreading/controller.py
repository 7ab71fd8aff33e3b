"""In xdist's controller, which ends with what a serial run would hold, in the same order."""

from collections.abc import Generator, Sequence
from typing import Any

import pytest
from xdist.dsession import Interrupted

from quantbench.phrases import counted
from quantbench.plugin import opt_in, options
from quantbench.plugin.failed_cases import in_collected_order
from quantbench.plugin.gating import gate_of
from quantbench.plugin.spreading.handover import ATTRIBUTE, take_over
from quantbench.plugin.spreading.hardware import gpu_variables, require_undisturbed_times, thread_variables
from quantbench.plugin.spreading.scheduling import ProblemScheduling
from quantbench.plugin.spreading.worker import PATHS
from quantbench.plugin.suite import suite_of


class SpreadController:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._workers = 0
        self._items: dict[str, pytest.Item] = {}
        self._ended: list[pytest.TestReport] = []  # each test's last report
        self._crashed: list[str] = []  # workers

    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        """A worker that replaces a crashed one inherits these, and so its GPU."""
        self._workers = len(specs)
        for worker, spec in enumerate(specs):
            spec.env |= thread_variables(self._workers)
            if not opt_in.is_named(self._config, "ranks"):  # whose cases need every GPU
                spec.env |= gpu_variables(worker, self._workers)

    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[PATHS] = list(self._config.args)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        """xdist's would collect nothing. The scope, the baseline and the summary need the cases."""
        self._items = {item.nodeid: item for item in session.perform_collect()}
        suite_of(self._config).close()  # whatever listed the kernels
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if options.is_timing(self._config):
            with options.as_usage_error():
                require_undisturbed_times(session.items, self._workers)

    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> ProblemScheduling | None:
        return ProblemScheduling(config, log, list(self._items.values())) if config.option.dist == "load" else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if session.testsfailed and not self._config.option.continue_on_collection_errors:
            raise session.Interrupted(f"{counted(session.testsfailed, 'error')} during collection")
        try:
            result = yield
        except Interrupted:
            if session.shouldfail:  # by -x, which is no interrupt
                raise session.Failed(session.shouldfail) from None
            raise
        finally:
            self._gather(session)
        if missing := len(self._items.keys() - {report.nodeid for report in self._ended}):
            suite_of(self._config).faults.append(f"no worker ran {counted(missing, 'test')}: run them without -n")
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, ATTRIBUTE):
            self._ended.append(report)

    def pytest_handlecrashitem(self, report: pytest.TestReport) -> None:
        self._ended.append(report)

    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error and error != "keyboard-interrupt":
            self._crashed.append(node.gateway.id)

    def _gather(self, session: pytest.Session) -> None:
        for report in in_collected_order(session, self._ended):
            if line := vars(report).pop(ATTRIBUTE, None):
                take_over(self._config, line)
            elif item := self._items.get(report.nodeid):
                gate_of(self._config).note_failure(item, "failed", str(report.longrepr))
        if self._crashed:
            crashed = ", ".join(self._crashed)
            suite_of(self._config).faults.append(f"a worker crashed ({crashed}): if memory ran out, use a smaller -n")
        if reporter := self._config.pluginmanager.get_plugin("terminalreporter"):
            for outcome in reporter.stats.keys() & {"failed", "error", "skipped", "passed"}:
                reporter.stats[outcome] = in_collected_order(session, reporter.stats[outcome])
