"""Sheets for a terminal, Markdown and CSV, in which users' text stays text. page/page.html.j2 renders them as HTML."""

import csv
import io
import re
import textwrap
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from quantbench.phrases import printable
from quantbench.report.sheet import Sheet

WIDTH = 120

_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is inert
# Mentions, references and links. A backslash does not stop them, and a code span does.
_LIVE_ON_GITHUB = re.compile(
    r"(?i)((?:(?:\b[a-z]+://|\bwww\.)[^\s`|\\]*|(?<![a-z0-9])@[\w-][\w./-]*|@[\w-]+\.[\w.-]+|#\d+|\bGH-\d+)+)"
)
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_FIGURE = re.compile(r"[+-]?\d+(\.\d+)?%?|-")


def as_text(sheets: Iterable[Sheet]) -> str:
    blocks = (
        [*_wrapped([sheet.title, *sheet.lead]), *_text_table(sheet), *_wrapped(sheet.notes)]
        + [f"  {printable(line)}" for line in sheet.verbatim]
        for sheet in sheets
    )
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def _wrapped(sentences: Iterable[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(WIDTH, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False)
    return [line for sentence in sentences for line in wrapper.wrap(printable(sentence))]


def _text_table(sheet: Sheet) -> list[str]:
    if not sheet.rows:
        return []
    has_headers = any(header.lstrip("<") for header in sheet.headers)
    grid = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), show_header=has_headers)
    for header in sheet.headers:
        is_words = header.startswith("<")
        name = Text("\n".join(map(printable, header.lstrip("<").split("\n"))))
        grid.add_column(name, justify="left" if is_words else "right", overflow="fold", no_wrap=not is_words)
    for row in sheet.rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))
    buffer = io.StringIO()
    Console(file=buffer, width=WIDTH, color_system=None).print(grid)
    return [line.rstrip() for line in buffer.getvalue().splitlines()]


def as_markdown(sheets: Iterable[Sheet]) -> str:
    blocks = []
    for sheet in sheets:
        blocks += [
            [f"### {_markdown_text(sheet.title)}"] if sheet.title else [],
            list(map(_markdown_item, sheet.lead)),
            _markdown_table(sheet) if sheet.rows else [],
            list(map(_markdown_item, sheet.notes)),
            _markdown_code(sheet.verbatim) if sheet.verbatim else [],
        ]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def _markdown_text(text: str) -> str:
    """For a table's cell or the middle of a line."""
    pieces = _LIVE_ON_GITHUB.split(printable(text))  # plain and live in turn
    return "".join(f"`{piece}`" if i % 2 else _MARKDOWN_SYNTAX.sub(r"\\\g<0>", piece) for i, piece in enumerate(pieces))


def _markdown_item(text: str) -> str:
    # At the start of a block, these would open a heading or another list.
    return "- " + re.sub(r"^\d+(?=[.)]( |$))|^(?=[#+-])", r"\g<0>\\", _markdown_text(text).strip())


def _markdown_code(lines: Sequence[str]) -> list[str]:
    fence = "`" * max([2, *map(len, re.findall("`+", " ".join(lines)))]) + "`"
    return [fence, *map(printable, lines), fence]


def _markdown_table(sheet: Sheet) -> list[str]:
    lines = [
        [_markdown_text(header.lstrip("<")) for header in sheet.headers],
        [":--" if header.startswith("<") else "--:" for header in sheet.headers],
        *([_markdown_text(str(cell)) for cell in row] for row in sheet.rows),
    ]
    return [f"| {' | '.join(cells)} |" for cells in lines]


def as_csv(sheet: Sheet) -> str:
    """The table alone. Numbers stay numbers, and None is empty."""
    buffer = io.StringIO()
    lines = [[header.lstrip("<") for header in sheet.headers], *sheet.rows]
    csv.writer(buffer, lineterminator="\n").writerows(map(_inert, line) for line in lines)
    return buffer.getvalue().rstrip("\n")


def _inert(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading quote."""
    if not isinstance(cell, str):
        return cell
    return f"'{printable(cell)}" if _FORMULA.match(cell) and not _FIGURE.fullmatch(cell) else printable(cell)
