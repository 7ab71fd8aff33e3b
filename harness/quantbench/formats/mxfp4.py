"""OCP MXFP4: W = e2m1 code * 2^(scale - 127), in blocks of 32."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from quantbench.formats.elements import E2M1_MAX, E8M0_BIAS, EVERY_BYTE, decode_e2m1, decode_e8m0, encode_e2m1
from quantbench.formats.schemes import Scheme
from quantbench.formats.weight import LegalValues, Weight, block_amax, blockwise

# Each rule is floor(log2 amax) - 2, plus one for some mantissas (in [1, 2)) of amax.
_ROUNDS_UP = {
    "floor": lambda mantissa: mantissa >= 2,
    "even": lambda mantissa: mantissa >= 1.75,
    "rceil": lambda mantissa: mantissa > 1.5,
    "ceil": lambda mantissa: mantissa > 1,
}


def choose_exponents(amax: Tensor, rule: str) -> Tensor:
    """The E8M0 byte of each block."""
    half_mantissa, exponent = torch.frexp(amax)
    biased = exponent - 1 - 2 + _ROUNDS_UP[rule](2 * half_mantissa) + E8M0_BIAS
    return torch.where(amax > 0, biased, 0).clamp(0, 254).to(torch.uint8)


@dataclass(frozen=True, eq=False, kw_only=True)
class Mxfp4Weight(Weight):
    codes: Tensor  # uint8 [N, K/2]
    scales: Tensor  # uint8 [N, K/32], E8M0

    @property
    def legal_values(self) -> LegalValues:
        return LegalValues({"extreme_codes": EVERY_BYTE}, E2M1_MAX, torch.float8_e8m0fnu, 2.0**-126, 2.0**E8M0_BIAS)

    @classmethod
    def encode(cls, values: Tensor, scheme: Scheme) -> Self:
        values = values.float()
        scales = choose_exponents(block_amax(values, scheme.block), scheme.rule or "floor")
        codes = encode_e2m1(blockwise(torch.div, values, decode_e8m0(scales), scheme.block))
        return cls(scheme=scheme, codes=codes, scales=scales)

    def decode(self) -> Tensor:
        return blockwise(Tensor.mul_, decode_e2m1(self.codes), decode_e8m0(self.scales), self.scheme.block)


WEIGHT = Mxfp4Weight
