"""INT4 in groups along K: W = (code - zero) * scale."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from quantbench.formats.elements import EVERY_BYTE, FP16_RANGE, pack_nibbles, unpack_nibbles
from quantbench.formats.schemes import WHOLE, Scheme
from quantbench.formats.weight import LegalValues, Tile, Weight, as_blocks, blockwise

SYMMETRIC_ZERO = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class Int4Weight(Weight):
    codes: Tensor  # uint8 [N, K/2]
    scales: Tensor  # float32 [N, groups]
    zeros: Tensor  # uint8 [N, groups], 0..15
    group_index: Tensor | None = None  # int32 [K], each column's group under act-order

    @property
    def group_size(self) -> int:
        return self.scheme.block[1] or self.shape[1]

    @property
    def legal_values(self) -> LegalValues:
        # AutoRound and llama.cpp's Q4_0 write negative scales.
        return LegalValues({"extreme_codes": EVERY_BYTE}, 15, torch.float16, *FP16_RANGE, has_negative_scales=True)

    @classmethod
    def encode(cls, values: Tensor, scheme: Scheme) -> Self:
        values = values.float()
        groups = as_blocks(values, scheme.block)[:, 0]  # [N, groups, group size]
        low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
        span = high - low if scheme.zero_bits else 2 * torch.maximum(high, -low)
        # Checkpoints keep scales in 16 bits, and the codes must be chosen under the rounded scale.
        scales = (span / 15).clamp(*FP16_RANGE).half().float()
        zeros = (-low / scales).round().clamp(0, 15) if scheme.zero_bits else torch.full_like(scales, SYMMETRIC_ZERO)
        steps = blockwise(torch.div, values, scales, scheme.block).round()
        codes = blockwise(torch.add, steps, zeros, scheme.block).clamp(0, 15)
        return cls(scheme=scheme, codes=pack_nibbles(codes), scales=scales, zeros=zeros.to(torch.uint8))

    def decode(self) -> Tensor:
        codes = unpack_nibbles(self.codes).float()
        if self.group_index is not None:
            return (codes - self.zeros[:, self.group_index]) * self.scales[:, self.group_index]
        centred = blockwise(Tensor.sub_, codes, self.zeros.float(), self.scheme.block)
        return blockwise(Tensor.mul_, centred, self.scales, self.scheme.block)

    def term_sizes(self, decoded: Tensor) -> Tensor:
        # Libraries form (code - 8) * scale + offset. Beside an outlier both terms are large, and cancel.
        offsets = replace(self, codes=torch.full_like(self.codes, 0x11 * SYMMETRIC_ZERO)).decode()
        return torch.hypot(decoded - offsets, offsets)

    def offsets(self) -> Tensor:
        """float32 [N, K]: -zero * scale"""
        return replace(self, codes=torch.zeros_like(self.codes)).decode()

    def tiles(self) -> dict[str, Tile]:
        # Under act-order any column can be in any group, so a split along K keeps every group.
        group = (1, WHOLE) if self.scheme.act_order else self.scheme.block
        return {"codes": (1, 2), "scales": group, "zeros": group}

    def take_columns(self, columns: range) -> Self:
        taken = super().take_columns(columns)
        if self.group_index is None:
            return taken
        return replace(taken, group_index=self.group_index[columns.start : columns.stop])


WEIGHT = Int4Weight
