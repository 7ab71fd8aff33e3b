"""NVFP4: W = e2m1 code * e4m3 block scale * global scale, in blocks of 16."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from quantbench.formats.elements import (
    E2M1_MAX,
    E4M3_MAX,
    EVERY_BYTE,
    decode_e2m1,
    decode_e4m3,
    encode_e2m1,
    round_to_e4m3,
)
from quantbench.formats.schemes import Scheme
from quantbench.formats.weight import LegalValues, Weight, block_amax, blockwise

_LEAST_E4M3 = 2.0**-9


def choose_global_scale(amax: Tensor) -> Tensor:
    return torch.where(amax > 0, amax / (E2M1_MAX * E4M3_MAX), 1.0)


def choose_block_scales(amax: Tensor, global_scale: Tensor) -> Tensor:
    """ModelOpt's recipe. The result is in amax's dtype and exact in E4M3."""
    return torch.where(amax > 0, round_to_e4m3((amax / (E2M1_MAX * global_scale)).clamp(min=_LEAST_E4M3)), 1.0)


@dataclass(frozen=True, eq=False, kw_only=True)
class Nvfp4Weight(Weight):
    codes: Tensor  # uint8 [N, K/2]
    scales: Tensor  # float8_e4m3fn [N, K/16], not swizzled
    global_scale: Tensor  # float32 [], a multiplier

    @property
    def legal_values(self) -> LegalValues:
        # The tensor cores read a block's scale without its sign.
        return LegalValues({"extreme_codes": EVERY_BYTE}, E2M1_MAX, torch.float8_e4m3fn, _LEAST_E4M3, E4M3_MAX)

    @classmethod
    def encode(cls, values: Tensor, scheme: Scheme) -> Self:
        values = values.float()
        amax = block_amax(values, scheme.block)
        global_scale = choose_global_scale(amax.max())
        scales = choose_block_scales(amax, global_scale)
        codes = encode_e2m1(blockwise(torch.div, values, scales * global_scale, scheme.block))
        return cls(scheme=scheme, codes=codes, scales=scales.to(torch.float8_e4m3fn), global_scale=global_scale)

    def decode(self) -> Tensor:
        scales = decode_e4m3(self.scales) * self.global_scale
        return blockwise(Tensor.mul_, decode_e2m1(self.codes), scales, self.scheme.block)


WEIGHT = Nvfp4Weight
