"""Plain-text tables and figures that fit a 120-column terminal."""

import io
import textwrap
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

WIDTH = 120


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """A header that starts with "<" is of words, set left and folded if need be. Others are of figures."""
    grid = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for header in headers:
        is_words = header.startswith("<")
        grid.add_column(
            Text(header.lstrip("<")), justify="left" if is_words else "right", overflow="fold", no_wrap=not is_words
        )
    for row in rows:
        grid.add_row(*map(Text, row))
    buffer = io.StringIO()
    Console(file=buffer, width=WIDTH, color_system=None).print(grid)
    return [line.rstrip() for line in buffer.getvalue().splitlines()]


def wrapped(sentence: str) -> list[str]:
    return textwrap.wrap(sentence, WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def figure(value: float) -> str:
    """Three significant digits, or all of the whole ones."""
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2 if value >= 0.9995 else 3}f}"


def duration(seconds: float) -> str:
    unit, scale = ("s", 1.0) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("us", 1e6)
    return f"{figure(seconds * scale)} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
