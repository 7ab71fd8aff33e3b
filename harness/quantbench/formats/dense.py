"""Unquantized weights."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from quantbench.formats.schemes import Scheme
from quantbench.formats.weight import Tile, Weight


@dataclass(frozen=True, eq=False, kw_only=True)
class DenseWeight(Weight):
    values: Tensor  # any float dtype [N, K]

    @classmethod
    def encode(cls, values: Tensor, scheme: Scheme) -> Self:
        return cls(scheme=replace(scheme, code_bits=8 * values.element_size()), values=values)

    def decode(self) -> Tensor:
        return self.values.float()

    def tiles(self) -> dict[str, Tile]:
        return {"values": (1, 1)}


WEIGHT = DenseWeight
