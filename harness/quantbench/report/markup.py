"""Markdown and CSV in which users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is inert
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_FIGURE = re.compile(r"[+-]?\d+(\.\d+)?%?|-")


def printable(text: str) -> str:
    """One line, with nothing in it that a terminal would act on."""
    return "".join(character if character.isprintable() else " " for character in text)


def markdown_text(text: str) -> str:
    """For a table's cell or the middle of a line."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(text))


def markdown_item(text: str) -> str:
    # At the start of a block, these would open a heading or another list.
    return "- " + re.sub(r"^\d+(?=[.)]( |$))|^(?=[#+-])", r"\g<0>\\", markdown_text(text).strip())


def markdown_code(lines: Iterable[str]) -> list[str]:
    listed = [printable(line) for line in lines]
    fence = "`" * max([2, *map(len, re.findall("`+", " ".join(listed)))]) + "`"
    return [fence, *listed, fence]


def markdown_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """As in `text.table`, a header that starts with "<" is of words and set left."""
    lines = [
        [markdown_text(header.lstrip("<")) for header in headers],
        [":--" if header.startswith("<") else "--:" for header in headers],
        *([markdown_text(cell) for cell in row] for row in rows),
    ]
    return [f"| {' | '.join(cells)} |" for cells in lines]


def csv_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Numbers stay numbers and None is empty. Text that a spreadsheet would run as a formula gets a leading quote."""
    buffer = io.StringIO()
    lines = [[header.lstrip("<") for header in headers], *rows]
    csv.writer(buffer, lineterminator="\n").writerows([_inert(cell) for cell in line] for line in lines)
    return buffer.getvalue()


def _inert(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    return "'" * bool(_FORMULA.match(cell) and not _FIGURE.fullmatch(cell)) + printable(cell)
