"""A shape class: the linear layers of a model that are alike in size and in how they are split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantbench.formats.schemes import MXFP4, Scheme, rounded_up
from quantbench.formats.splits import Section

HEAD = "lm_head"  # the one shape class that belongs to no layer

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
    is_biased: bool = False
    beside: int = 0  # parameters of one layer that come with this class and stay in float, such as a router
    padded_width: int = 0  # an expert's width, where vLLM pads each rank's share of it to whole MXFP4 blocks

    def padded(self, scheme: Scheme, world: int) -> "ShapeClass":
        """As it is cut over `world` ranks: the same, or with zeros after the last rank's share."""
        width, step = self.padded_width, MXFP4.block[1] * world
        if scheme.format != "mxfp4" or world == 1 or width % step == 0:
            return self
        wider = rounded_up(width, step)
        if self.axis == "row":
            return replace(self, in_features=wider, padded_width=0)
        spellings = [
            {
                module: tuple(Section(s.rows // width * wider, s.heads // width * wider) for s in sections)
                for module, sections in spelling.items()
            }
            for spelling in self.spellings
        ]
        return replace(self, spellings=spellings, padded_width=0)

    def shard_shape(self, projections: Projections, world: int) -> tuple[int, int]:
        """(K, N) on one rank"""
        row_world, column_world = (world if self.axis == axis else 1 for axis in ("row", "column"))
        rows = sum(section.shard(column_world).rows for sections in projections.values() for section in sections)
        return self.in_features // row_world, rows


def single(
    name: str,
    axis: str,
    module: str | Sequence[str],
    in_features: int,
    section: Section,
    layers: Sequence[int],
    is_biased: bool = False,
    beside: int = 0,
) -> ShapeClass:
    """The class of a projection that is merged with no other. It may go by several names."""
    modules = [module] if isinstance(module, str) else module
    spellings: list[Projections] = [{spelling: (section,)} for spelling in modules]
    return ShapeClass(name, axis, in_features, spellings, layers, is_biased=is_biased, beside=beside)
