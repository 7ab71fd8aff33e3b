"""Which experts, and which of their intermediate channels, each rank holds, as vLLM cuts them."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantbench.formats.linear import Part
from quantbench.formats.schemes import Scheme, blocks_along
from quantbench.formats.splits import Section


@dataclass(frozen=True)
class Split:
    global_experts: int
    whole_width: int  # the intermediate size
    scheme: Scheme
    world: int
    by_expert: bool = False

    @property
    def obstacle(self) -> str | None:
        if self.by_expert:
            return f"there are only {self.global_experts} experts" if self.world > self.global_experts else None
        return f"the experts' width of {self.whole_width} does not divide" if self.whole_width % self.world else None

    @property
    def width(self) -> int:
        """On every rank. No block of scales is cut, so the first ranks take more and the last are filled with zeros."""
        if self.by_expert or self.world == 1:
            return self.whole_width
        block = math.lcm(self.scheme.row_alignment, self.scheme.column_alignment)
        return blocks_along(self.whole_width, block * self.world) * block

    def channels(self, rank: int) -> range:
        if self.by_expert:
            return range(self.whole_width)
        return range(self.whole_width)[rank * self.width : (rank + 1) * self.width]

    def experts(self, rank: int) -> range:
        if not self.by_expert:
            return range(self.global_experts)
        share, left_over = divmod(self.global_experts, self.world)
        first = rank * share + min(rank, left_over)
        return range(first, first + share + (rank < left_over))

    def local_ids(self, ids: Tensor, rank: int) -> Tensor:
        """Counted among the rank's experts, and -1 for another rank's."""
        own = self.experts(rank)
        return torch.where((ids >= own.start) & (ids < own.stop), ids - own.start, -1)


def padded_rows(part: Part, rows: range, length: int) -> Part:
    return Part(part.weight.take_rows([rows]), part.rotation).padded((Section(length),), part.weight.shape[1])


def padded_columns(part: Part, columns: range, length: int) -> Part:
    weight = Part(part.weight.take_columns(columns)).padded(part.row_sections, length).weight
    missing = length - len(columns)
    if (group_index := getattr(weight, "group_index", None)) is not None:
        weight = replace(weight, group_index=pad(group_index, (0, missing)))  # type: ignore[call-arg]
    if part.rotation is None:
        return Part(weight)
    rotation = part.rotation.take_columns(columns)
    idle_pairs = (torch.arange(missing) % rotation.group_size).to(rotation.pairs).expand(rotation.rounds, -1)
    rotation = replace(
        rotation,
        theta=pad(rotation.theta, (0, missing // 2)),
        pairs=torch.cat([rotation.pairs, idle_pairs], dim=1),
        channel_scales=pad(rotation.channel_scales, (0, missing), value=1),
    )
    return Part(weight, rotation)
