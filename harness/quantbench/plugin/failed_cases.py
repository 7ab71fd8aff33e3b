"""A wrong kernel fails in every case, for one reason. The summary says so once."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from quantbench.phrases import counted
from quantbench.report.sheet import Sheet
from quantbench.results.record import grouped
from quantbench.runner.worker.child import PACKAGE

TO_REPLAY = "\nto replay it: "

_MOST_IN_FULL = 2  # kernels whose first failure pytest prints


def case_reports(reporter: pytest.TerminalReporter, *outcomes: str) -> list[pytest.TestReport]:
    """Of the suite's cases, which plugin/coverage.py marks, and of no other test."""
    reports = (report for outcome in outcomes for report in reporter.stats.get(outcome, ()))
    return [report for report in reports if hasattr(report, "quantbench_case")]


def in_collected_order(session: pytest.Session, reports: Iterable[pytest.TestReport]) -> list[pytest.TestReport]:
    """Under -n they arrive in any order."""
    places = {item.nodeid: place for place, item in enumerate(session.items)}
    return sorted(reports, key=lambda report: places.get(report.nodeid, -1))


def _name(report: pytest.TestReport) -> str:
    return report.nodeid.partition("::")[2]


def _by_kernel(reports: list[pytest.TestReport]) -> dict[str, list[pytest.TestReport]]:
    """A case's id ends with its kernel's name."""
    return grouped(reports, lambda report: _name(report).rpartition("-")[2].removesuffix("]"))


@contextmanager
def only_first_failures(reporter: pytest.TerminalReporter) -> Iterator[None]:
    """Meanwhile pytest knows of one failure for each of the first few kernels. Its closing count has them all."""
    failed = reporter.stats.get("failed", [])
    whole, cases = list(failed), case_reports(reporter, "failed")
    if len(cases) > _MOST_IN_FULL:
        firsts = [own[0] for own in _by_kernel(cases).values()][:_MOST_IN_FULL]
        hidden = set(map(id, cases)) - set(map(id, firsts))
        failed[:] = [report for report in whole if id(report) not in hidden]
    try:
        yield
    finally:
        failed[:] = whole


def failure_sheet(reporter: pytest.TerminalReporter, judged: Collection[str]) -> Sheet:
    """The count of cases, and a line for each kernel that failed. A case that the gate has judged is in its table."""
    passed, failed = case_reports(reporter, "passed"), case_reports(reporter, "failed", "error")
    lines = [
        f"{kernel}, in {counted(len(own), 'case')}: {_cause(own[0])}"
        for kernel, own in _by_kernel([report for report in failed if _name(report) not in judged]).items()
    ]
    refused = sum(report.quantbench_refused for report in case_reports(reporter, "skipped"))
    refusals = f" Kernels refused {refused} more." if refused else ""
    if failed:
        title = f"FAILED: {len(failed)} of {counted(len(passed) + len(failed), 'case')}.{refusals}"
        return Sheet(title, verbatim=lines)
    is_green = passed and not reporter.stats.get("failed")  # a test that is no case may have failed
    return Sheet(f"No case failed, of {len(passed)} that ran.{refusals}" if is_green else "")


def refusal_lines(reports: list[pytest.TestReport]) -> list[str]:
    """For each kernel from a file that refused some of its real cases."""
    real = [report for report in reports if report.quantbench_case[0] and "/test_triton.py" not in report.nodeid]
    counts = (
        (kernel, sum(one.quantbench_refused for one in own), len(own)) for kernel, own in _by_kernel(real).items()
    )
    return [
        f"{kernel} refused {refused} of its {counted(cases, 'case')}" for kernel, refused, cases in counts if refused
    ]


def failure_message(report: pytest.TestReport) -> str:
    message = getattr(getattr(report.longrepr, "reprcrash", None), "message", None) or str(report.longrepr)
    return message.strip().removeprefix("Failed: ")


def failure_place(report: pytest.TestReport) -> str:
    """Where a test's own code raised. For a kernel's fault, that would only be a line of ours."""
    crash = getattr(report.longrepr, "reprcrash", None)
    return f"{crash.path}:{crash.lineno}" if crash and not Path(crash.path).is_relative_to(PACKAGE) else ""


def _cause(report: pytest.TestReport) -> str:
    return failure_message(report).partition("\n")[0][:200]
