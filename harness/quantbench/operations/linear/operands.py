"""One rank's layer, loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from quantbench.formats.dense import DenseWeight
from quantbench.formats.encoding import format_error
from quantbench.formats.linear import Linear
from quantbench.formats.weight import copy_to
from quantbench.operations.inputs import FEW_ROWS, Draw, Kind, draw_input
from quantbench.operations.linear.reference import make_trials
from quantbench.operations.linear.settling import settle
from quantbench.operations.operation import Operands
from quantbench.operations.trial import LARGEST_DECODE_BATCH, Arithmetic, Inputs, Trial

_LARGE_LAYER = 2**23  # weights


@dataclass(frozen=True, eq=False)
class LinearOperands(Operands):
    layer: Linear
    source: Linear | None = None  # the same shard in float

    can_repeat_rows = True

    def distinct_rows(self, kind: Kind, rows: int) -> int:
        """On a large layer, only the timed input has no repeats. The reference would be a quarter of a run's time."""
        is_large = self.layer.out_features * self.layer.in_features > _LARGE_LAYER
        if is_large and kind == "plain" and rows <= LARGEST_DECODE_BATCH:
            return min(rows, FEW_ROWS)
        return super().distinct_rows(kind, rows)

    @property
    def stored_bytes(self) -> int:
        return round(self.bits_per_weight * self.layer.out_features * self.layer.in_features / 8)

    @property
    def bits_per_weight(self) -> float:
        return self.layer.bits_per_weight

    @cached_property
    def format_error(self) -> float | None:
        return format_error(self.layer, self.source) if self.source else None

    def cast(self, dtype: torch.dtype) -> Self:
        """A dense layer takes the kernel's dtype, so that its bytes are those that the kernel reads."""
        if self.layer.format != "dense":
            return self
        parts = []
        for part in self.layer.parts:
            assert isinstance(part.weight, DenseWeight)
            parts.append(replace(part, weight=DenseWeight.encode(part.weight.values.to(dtype), part.weight.scheme)))
        return replace(self, layer=Linear(tuple(parts)))

    def copy(self, device: torch.device, number: int) -> Linear:
        """The same rows in another order. It takes the same time, and its reference needs no new product."""
        parts = []
        for part in self.layer.parts:
            rotation = part.rotation and part.rotation.map_tensors(partial(copy_to, device=device))
            parts.append(replace(part, weight=part.weight.rolled(number, device), rotation=rotation))
        return Linear(tuple(parts))

    def shifted(self, output: Tensor, steps: int) -> Tensor:
        weights = [part.weight for part in self.layer.parts]
        pieces = zip(weights, output.split([weight.shape[0] for weight in weights], dim=1), strict=True)
        return torch.cat([weight.roll_rows(piece, steps, 1) for weight, piece in pieces], dim=1)

    def draw(self, draw: Draw, arithmetic: Arithmetic) -> Inputs:
        x = draw_input(draw, self.layer.in_features, arithmetic.dtype)
        return (settle(x, self.layer, arithmetic.activations, replace(draw, number=-1 - draw.number).generator()),)

    def trials(self, inputs: Sequence[Inputs], arithmetic: Arithmetic) -> list[Trial]:
        return make_trials(self.layer, [x for (x,) in inputs], arithmetic)

    def bytes_and_flop(self, rows: int, dtype: torch.dtype) -> tuple[int, int]:
        k, n = self.layer.in_features, self.layer.out_features
        return self.stored_bytes + rows * (k + n) * dtype.itemsize, 2 * rows * k * n
