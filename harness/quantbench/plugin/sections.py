"""A section of pytest's summary, and how much of it is printed."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

import pytest

from quantbench.report.rendering import as_text
from quantbench.report.sheet import Sheet

VERBOSITY = "quantbench"  # the ini option is verbosity_quantbench, as with pytest's own kinds
_FEWEST_ROWS = 2


def is_verbose(config: pytest.Config) -> bool:
    return config.get_verbosity(VERBOSITY) > 0


def show(reporter: pytest.TerminalReporter, title: str, sheets: Iterable[Sheet]) -> None:
    if text := as_text(sheets):
        reporter.section(title)
        reporter.write_line(text)


def count_lines(sheets: Iterable[Sheet]) -> int:
    return len(as_text(sheets).splitlines())


def fitted(sheets: Sequence[Sheet], lines: int) -> list[Sheet]:
    """The longest tables and lists lose their last rows first. If that is not enough, the last sheets go."""
    if count_lines(sheets) <= lines:
        return list(sheets)
    sizes = range(_FEWEST_ROWS, lines)
    fitting = bisect_right(sizes, lines, key=lambda most: count_lines(sheet.first(most) for sheet in sheets))
    cut = [sheet.first(sizes[fitting - 1] if fitting else _FEWEST_ROWS) for sheet in sheets]
    if fitting:
        return cut
    ending = Sheet("-v prints more tables.")
    kept = bisect_right(range(1, len(cut)), lines, key=lambda count: count_lines([*cut[:count], ending]))
    return [*cut[:kept], ending]
