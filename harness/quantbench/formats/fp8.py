"""FP8: W = e4m3 code * scale."""

import torch
from torch import Tensor

from quantbench.formats.eight_bit import EightBitWeight
from quantbench.formats.elements import E4M3_MAX, EVERY_BYTE, decode_e4m3

_CODE_RANGES = {
    "extreme_codes": [byte for byte in EVERY_BYTE if byte & 0x7F != 0x7F],  # all but NaN
    "subnormal_codes": [byte for byte in EVERY_BYTE if byte & 0x78 == 0],
}


class Fp8Weight(EightBitWeight):
    LARGEST_CODE = E4M3_MAX
    CODE_RANGES = _CODE_RANGES

    @staticmethod
    def _to_codes(scaled: Tensor) -> Tensor:
        return scaled.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)

    def _code_values(self) -> Tensor:
        return decode_e4m3(self.codes)


WEIGHT = Fp8Weight
