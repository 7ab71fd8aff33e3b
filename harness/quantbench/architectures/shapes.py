"""A shape class: the linear layers of a model that are alike in size and in how they are split."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantbench.formats.splits import Section

# Module name within a decoder layer -> the sections of its rows. Several are merged along N.
Projections = dict[str, tuple[Section, ...]]


@dataclass(frozen=True)
class Routing:
    """An estimate of a mixture of experts' load, taking every expert to be as likely as any other."""

    experts: int
    top_k: int

    def active_experts(self, batch: int) -> float:
        return self.experts * (1 - (1 - self.top_k / self.experts) ** batch)

    def rows_per_expert(self, batch: int) -> int:
        return round(batch * self.top_k / self.active_experts(batch))


@dataclass(frozen=True, eq=False)
class ShapeClass:
    name: str
    axis: str  # "column" splits N, "row" splits K, "replicated" neither
    in_features: int
    spellings: Sequence[Projections]  # the ways in which checkpoints store it, the usual one first
    layers: Sequence[int]
    routing: Routing | None = None

    def shard_shape(self, projections: Projections, world: int) -> tuple[int, int]:
        """(K, N) on one rank"""
        row_world, column_world = (world if self.axis == axis else 1 for axis in ("row", "column"))
        rows = sum(section.shard(column_world).rows for sections in projections.values() for section in sections)
        return self.in_features // row_world, rows


def single(name: str, axis: str, module: str, in_features: int, section: Section, layers: Sequence[int]) -> ShapeClass:
    """The class of a projection that is merged with no other."""
    return ShapeClass(name, axis, in_features, [{module: (section,)}], layers)
