"""FP8: W = e4m3 code * scale."""

import torch
from torch import Tensor

from quantbench.formats.eight_bit import EightBitWeight
from quantbench.formats.elements import E4M3_MAX, decode_e4m3


class Fp8Weight(EightBitWeight):
    LARGEST_CODE = E4M3_MAX

    @staticmethod
    def _to_codes(scaled: Tensor) -> Tensor:
        return scaled.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)

    def _code_values(self) -> Tensor:
        return decode_e4m3(self.codes)


WEIGHT = Fp8Weight
