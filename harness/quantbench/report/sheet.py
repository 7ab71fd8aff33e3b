"""The one table model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

MOST_LISTED = 24


@dataclass
class Sheet:
    """A title, a table and notes, each of which may be empty. All of it is plain text, which a renderer escapes."""

    title: str = ""
    headers: Sequence[str] = ()  # one that starts with "<" is of words, and is set left. The others are of figures
    rows: Sequence[Sequence[object]] = ()
    notes: list[str] = field(default_factory=list)
    lead: list[str] = field(default_factory=list)  # between the title and the table
    verbatim: list[str] = field(default_factory=list)  # last, and never wrapped: commands, or names to copy

    @classmethod
    def of_rows(cls, title: str, rows: Sequence[Mapping[str, object]]) -> "Sheet":
        """From rows that name their cells by header."""
        return cls(title, list(rows[0] if rows else ()), [list(row.values()) for row in rows])

    def spaced(self) -> list["Sheet"]:
        """For a terminal: the heading, the table and a list of the notes, each set apart."""
        notes = Sheet(notes=[f"- {note}" for note in self.notes], verbatim=self.verbatim)
        return [Sheet(self.title, lead=self.lead), Sheet("", self.headers, self.rows), notes]

    def first(self, count: int) -> "Sheet":
        """With only so many rows and verbatim lines."""
        rest = max(len(self.rows) - count, 0) + max(len(self.verbatim) - count, 0)
        if rest <= 1:  # saying so would take the line that it saves
            return self
        if self.rows:
            return replace(self, rows=self.rows[:count], notes=[f"and {rest} more, which -v prints", *self.notes])
        return replace(self, verbatim=[*self.verbatim[:count], f"and {rest} more, which -v prints"])


def listing(title: str, names: Iterable[str], most: int | None = MOST_LISTED) -> list[Sheet]:
    """Nothing, if there are no names."""
    listed = list(names)
    if most and len(listed) > most:
        listed[most:] = [f"and {len(listed) - most} more"]
    return [Sheet(title, verbatim=listed)] if listed else []


def none_worse(left_out: int) -> list[str]:
    """The note under a table that shows only its worst rows."""
    return [f"{left_out} more, none worse than these"] if left_out else []


def times(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else "-"


class Footnotes:
    """Numbers the different gaps of a table's sums."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def mark(self, lacking: Sequence[str]) -> str:
        return f"*{self._numbers.setdefault(', '.join(lacking), len(self._numbers) + 1)}" if lacking else ""

    @property
    def notes(self) -> list[str]:
        return [f"*{number} incomplete: lacks {lacking}" for lacking, number in self._numbers.items()]
