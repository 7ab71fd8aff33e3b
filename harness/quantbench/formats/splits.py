"""Which rows and columns of a layer each tensor-parallel rank holds, as vLLM cuts them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quantbench.errors import InputError
from quantbench.formats.schemes import Scheme

MAX_WORLD = 1024
_SUGGESTED_WORLDS = range(1, 65)


@dataclass(frozen=True)
class Section:
    """A run of output rows that is split on its own, such as the k in a stored [q, k, v]."""

    rows: int
    heads: int = 0  # ranks get whole heads; 0 lets a cut fall on any row
    replicate: bool = False  # KV heads: with more ranks than heads, each rank holds one whole head

    def pieces(self, world: int) -> int:
        return min(world, self.heads) if self.replicate else world

    def can_split(self, world: int) -> bool:
        pieces = self.pieces(world)
        return world % pieces == 0 and (self.heads or self.rows) % pieces == 0

    def shard(self, world: int) -> "Section":
        pieces = self.pieces(world)
        return Section(self.rows // pieces, self.heads // pieces, self.replicate)


def rank_rows(sections: Sequence[Section], rank: int, world: int) -> list[range]:
    ranges = []
    offset = 0
    for section in sections:
        length = section.shard(world).rows
        start = offset + rank // (world // section.pieces(world)) * length
        ranges.append(range(start, start + length))
        offset += section.rows
    return ranges


def rank_columns(in_features: int, rank: int, world: int) -> range:
    length = in_features // world
    return range(rank * length, (rank + 1) * length)


def split_obstacle(scheme: Scheme, sections: Sequence[Section], in_features: int, axis: str, world: int) -> str | None:
    """Why one projection cannot be cut this way, or None if it can."""
    if world == 1 or axis == "replicated":
        return None
    if axis == "row":
        if in_features % (world * scheme.column_alignment):
            return f"K={in_features} does not give each rank a multiple of {scheme.column_alignment} ({scheme.label})"
        return None
    for section in sections:
        if not section.can_split(world):
            return f"{section.heads} heads do not divide" if section.heads else f"N={section.rows} does not divide"
        is_whole = len(sections) == 1 and section.pieces(world) == 1
        if section.shard(world).rows % scheme.row_alignment and not is_whole:
            return f"N={section.rows} does not give each rank a multiple of {scheme.row_alignment} ({scheme.label})"
    return None


def require_split(subject: str, world: int, obstacle: Callable[[int], str | None]) -> None:
    """Refuse a world size that has an obstacle, and name those that have none."""
    if reason := obstacle(world):
        workable = ", ".join(str(size) for size in _SUGGESTED_WORLDS if not obstacle(size))
        raise InputError(f"cannot split {subject} over {world} ranks: {reason}. World sizes that work: {workable}")
