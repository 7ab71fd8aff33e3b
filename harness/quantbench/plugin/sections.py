"""A section of pytest's summary."""

from collections.abc import Iterable

import pytest

from quantbench.report.rendering import as_text
from quantbench.report.sheet import Sheet


def show(reporter: pytest.TerminalReporter, title: str, sheets: Iterable[Sheet]) -> None:
    if text := as_text(sheets):
        reporter.section(title)
        reporter.write_line(text)
