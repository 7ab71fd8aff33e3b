"""The work of the launches that the simulated GPU runs. Counts are exact, and are no times.

with counting() as work:
    kernel(x)
work.launches, work.total.instructions, work.by_line
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple


class SourceLine(NamedTuple):
    """The innermost line in the kernel's own files. Code that has none gets its function's name, and 0."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}" if self.number else self.file


class Counts(NamedTuple):
    """As Tally in ptx/core/interface.h. A loop that only waits, for a lock or an mbarrier, counts as nothing."""

    instructions: int = 0  # of PTX, once for each warp that comes to one, whether or not its guard holds
    global_bytes: int = 0  # 32 for each sector that a warp's access touches
    shared_wavefronts: int = 0
    fewest_wavefronts: int = 0  # that the same accesses would take with no bank conflict


@dataclass
class CountedWork:
    first_blocks: int | None = None  # see `counting`
    from_the_end: bool = False
    launches: int = 0
    by_line: dict[SourceLine, Counts] = field(default_factory=dict)
    # What ran with no PTX -> the bytes of its tensors, for each call
    operators: dict[str, list[int]] = field(default_factory=dict)

    @property
    def total(self) -> Counts:
        return _sum_of(*self.by_line.values())

    def add_launch(self, by_line: Mapping[SourceLine, Counts]) -> None:
        self.launches += 1
        for line, counts in by_line.items():
            self.by_line[line] = _sum_of(self.by_line.get(line, Counts()), counts)


open_counts: list[CountedWork] = []  # the innermost last


@contextmanager
def counting(first_blocks: int | None = None, from_the_end: bool = False) -> Iterator[CountedWork]:
    """Counts what runs inside, eagerly or by a graph's replay. A capture runs nothing.

    With `first_blocks`, a launch runs only so many blocks, in whole clusters, and any that those wait for. Their counts
    are scaled to the grid, so they are estimates. A launch that is cut short writes nothing.
    `from_the_end` starts with the grid's last block, and goes backwards.
    """
    open_counts.append(work := CountedWork(first_blocks, from_the_end))
    try:
        yield work
    finally:
        open_counts.pop()


def note_operator(name: str, size: int) -> None:
    for work in open_counts:
        work.operators.setdefault(name, []).append(size)


def bytes_of(values: Iterable[object]) -> int:
    """Of the tensors among them, each once."""
    return sum({id(value): getattr(value, "nbytes", 0) for value in values}.values())


def _sum_of(*counts: Counts) -> Counts:
    return Counts(*map(sum, zip(*counts, strict=True)))
