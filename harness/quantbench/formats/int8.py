"""Symmetric INT8: W = code * scale."""

import torch
from torch import Tensor

from quantbench.formats.eight_bit import EightBitWeight


class Int8Weight(EightBitWeight):
    LARGEST_CODE = 127.0

    @staticmethod
    def _to_codes(scaled: Tensor) -> Tensor:
        return scaled.round().clamp(-127, 127).to(torch.int8)


WEIGHT = Int8Weight
