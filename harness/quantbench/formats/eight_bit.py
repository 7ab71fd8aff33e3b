"""One byte per weight and one float scale per tensor, channel or block: what FP8 and INT8 share."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from quantbench.formats.elements import FP16_RANGE
from quantbench.formats.schemes import Scheme
from quantbench.formats.weight import LegalValues, Weight, block_amax, blockwise

_LEAST_SCALE = 2.0**-30  # of a row that training has left all but dead


@dataclass(frozen=True, eq=False, kw_only=True)
class EightBitWeight(Weight):
    LARGEST_CODE: ClassVar[float]
    CODE_RANGES: ClassVar[Mapping[str, Sequence[int]]]  # as `LegalValues.codes`

    codes: Tensor  # [N, K]
    scales: Tensor  # float32 [ceil(N / block rows), ceil(K / block columns)]

    @staticmethod
    @abstractmethod
    def _to_codes(scaled: Tensor) -> Tensor: ...

    def _code_values(self) -> Tensor:
        return self.codes.float()

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns under one scale: (N, K) per tensor, (1, K) per channel."""
        return self.scheme.block[0] or self.shape[0], self.scheme.block[1] or self.shape[1]

    @property
    def legal_values(self) -> LegalValues:
        codes = self.CODE_RANGES, self.LARGEST_CODE
        if self.scheme.scale_bits == 16:
            return LegalValues(*codes, torch.float16, *FP16_RANGE, has_negative_scales=True)
        # A float32 scale has no ends that matter, so the largest is that of the largest float16 weight.
        largest = FP16_RANGE[1] / self.LARGEST_CODE
        return LegalValues(*codes, torch.float32, _LEAST_SCALE, largest, has_negative_scales=True)

    @classmethod
    def encode(cls, values: Tensor, scheme: Scheme) -> Self:
        values = values.float()
        scales = block_amax(values, scheme.block) / cls.LARGEST_CODE
        scales = torch.where(scales > 0, scales, 1.0)
        codes = cls._to_codes(blockwise(torch.div, values, scales, scheme.block))
        return cls(scheme=scheme, codes=codes.contiguous(), scales=scales)

    def decode(self) -> Tensor:
        return blockwise(torch.mul, self._code_values(), self.scales, self.scheme.block)
