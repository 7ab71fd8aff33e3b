"""Symmetric INT8: W = code * scale."""

import torch
from torch import Tensor

from quantbench.formats.eight_bit import EightBitWeight
from quantbench.formats.elements import EVERY_BYTE

_CODE_RANGES = {"extreme_codes": [*EVERY_BYTE, *[0x80, 0x7F] * 64]}  # compressed-tensors writes -128, which has no twin


class Int8Weight(EightBitWeight):
    LARGEST_CODE = 127.0
    CODE_RANGES = _CODE_RANGES

    @staticmethod
    def _to_codes(scaled: Tensor) -> Tensor:
        return scaled.round().clamp(-127, 127).to(torch.int8)


WEIGHT = Int8Weight
