"""What may still be running when an overlapped launch starts. core/overlap.h holds the launch to it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from quantbench.simulator.ptx.areas import Allocation

# Of Trail in core/overlap.h.
_FIELDS = _AREA, _OFFSET, _SIZE, _PC, _KIND = range(5)
WRITE, LATE_READ, FIRST_READ = range(3)


class TouchedMemory:
    """By a launch, or by other work."""

    def __init__(self, trails: bytes, memory: Sequence[Allocation], author_at: Callable[[int], str]) -> None:
        self._trails, self._memory = np.frombuffer(trails, np.int64).reshape(-1, len(_FIELDS)), memory
        self._author_at = author_at  # a pc

    @classmethod
    def of_writing(cls, memory: Iterable[Allocation], author: str) -> "TouchedMemory":
        written = [allocation for allocation in memory if allocation.size]
        trails = np.array([(index, 0, size, 0, WRITE) for index, (_, size) in enumerate(written)], np.int64)
        return cls(trails.tobytes(), written, lambda _: author)

    def spans(self, kind: int) -> np.ndarray:
        """int64 [spans, 2]: the start and the end on the host"""
        return self._spans[self._trails[:, _KIND] == kind]

    def access_to(self, memory: Allocation, kind: int) -> str | None:
        meets = (self._spans[:, 0] < memory.start + memory.size) & (memory.start < self._spans[:, 1])
        pcs = self._trails[meets & (self._trails[:, _KIND] == kind), _PC]
        return f"{self._author_at(int(pcs[0]))} {'writes' if kind == WRITE else 'reads'}" if len(pcs) else None

    @cached_property
    def _spans(self) -> np.ndarray:
        bases = np.array([start for start, _ in self._memory], np.int64)
        starts = bases[self._trails[:, _AREA]] + self._trails[:, _OFFSET]
        return np.stack([starts, starts + self._trails[:, _SIZE]], axis=1)


class Overlapped(NamedTuple):
    """By one launch. The spans are as Spans in core/interface.h wants them."""

    touched: tuple[TouchedMemory, ...]
    written: np.ndarray
    read: np.ndarray

    def key_for(self, memory: Sequence[Allocation]) -> Hashable:
        """Wherever that memory lies."""
        both = (self.written, self.read) if self.touched else ()
        clipped = (np.clip(spans - start, 0, size) for spans in both for start, size in memory)
        return tuple(spans[spans[:, 0] < spans[:, 1]].tobytes() for spans in clipped)

    def access_to(self, memory: Allocation) -> str:
        found = (work.access_to(memory, kind) for kind in (WRITE, LATE_READ) for work in reversed(self.touched))
        return next(filter(None, found))


class Unfinished:
    """The work of a stream that a launch would overlap, if it asked to."""

    def __init__(self) -> None:
        self.touched: list[TouchedMemory] = []
        self.last_has_waited = False

    def overlapped(self, overlaps: bool) -> Overlapped:
        touched = tuple(self.touched) if overlaps else ()
        return Overlapped(touched, *(_merged([work.spans(kind) for work in touched]) for kind in (WRITE, LATE_READ)))

    def read_with_no_wait(self, memory: Allocation) -> str | None:
        """By the launch that has just ended, if it never waited at all."""
        return None if self.last_has_waited else self.touched[-1].access_to(memory, FIRST_READ)


def _merged(parts: list[np.ndarray]) -> np.ndarray:
    """In order, and with no two that touch."""
    if not any(map(len, parts)):
        return np.empty((0, 2), np.int64)
    starts, ends = np.sort(np.concatenate(parts), axis=0).T
    has_gap = starts[1:] > ends[:-1]
    return np.stack([starts[np.r_[True, has_gap]], ends[np.r_[has_gap, True]]], axis=1)
