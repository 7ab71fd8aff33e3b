"""One byte per weight and one float scale per tensor, channel or block: what FP8 and INT8 share."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from quantbench.formats.schemes import Scheme
from quantbench.formats.weight import Weight, block_amax, blockwise


@dataclass(frozen=True, eq=False, kw_only=True)
class EightBitWeight(Weight):
    LARGEST_CODE: ClassVar[float]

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

    @classmethod
    def encode(cls, values: Tensor, scheme: Scheme) -> Self:
        values = values.float()
        scales = block_amax(values, scheme.block) / cls.LARGEST_CODE
        scales = torch.where(scales > 0, scales, 1.0)
        codes = cls._to_codes(blockwise(torch.div, values, scales, scheme.block))
        return cls(scheme=scheme, codes=codes.contiguous(), scales=scales)

    def decode(self) -> Tensor:
        return blockwise(torch.mul, self._code_values(), self.scales, self.scheme.block)
