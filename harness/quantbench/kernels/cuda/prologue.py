"""The launches before a ParoQuant product: its rotation, quantizing tokens to E4M3, or both."""

from functools import cache
from math import ceil

import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.linear import Linear
from quantbench.kernels.cuda.packing import TILE_K
from quantbench.kernels.cuda.product import ALL_SHARED, require_blocks, require_int32
from quantbench.kernels.cuda.quantizers import QUANTIZER_WARPS, token_quantizer
from quantbench.kernels.cuda.tiling import MOST_SPLITS, Card
from quantbench.kernels.cuda.turns import pack_rotation
from quantbench.kernels.nvrtc.kernel import CudaKernel, cuda_kernel

_MOST_WARPS = 16
_ROTATING_WARPS = 4  # in a block that needs no cluster
_LONGEST_QUANTIZED = MOST_SPLITS * _MOST_WARPS * TILE_K  # a token is one cluster's, with a warp for each group


@cache
def prologue_kernel(rotates: bool, quantizes: bool, tokens: int, for_quantizer: bool = False) -> CudaKernel:
    defines = {"ROTATES": rotates, "QUANTIZES": quantizes, "TOKENS": tokens, "FOR_QUANTIZER": for_quantizer}
    return cuda_kernel("source/prologue.cu", "prologue", defines, shared_carveout=ALL_SHARED)


class Prologue:
    def __init__(self, layer: Linear, overlaps: bool) -> None:
        tables = [pack_rotation(part.rotation) for part in layer.parts if part.rotation]
        self._tables = [torch.stack(by_part) for by_part in zip(*tables, strict=True)]
        self._parts, self._overlaps, self._card = len(tables), overlaps, Card.at_hand()

    def __call__(
        self, x: Tensor, rotates: bool, quantizes: bool, for_quantizer: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """[M, K] if it rotates, else [parts, M, K] -> [parts, M, K] in x's type, and the tokens' scales [parts, M]

        With `for_quantizer` the result has the bits of bfloat16, even where x is float16.
        """
        (m, k), parts = x.shape[-2:], self._parts
        groups, tokens = k // TILE_K, 1 if m <= 8 else 2 if m <= 16 else 4
        if quantizes and self._card.has_clusters and k > _LONGEST_QUANTIZED:
            raise Unsupported(f"quantizes tokens only up to K={_LONGEST_QUANTIZED}")
        require_int32(quadruples_of_rotated_values=parts * m * k // 4)
        require_blocks(ceil(m / tokens))
        out = x.new_empty(parts, m, k)
        scales = x.new_empty(parts, m, dtype=torch.float32) if quantizes else None
        tensors = *self._tables, x.contiguous(), out, scales
        if quantizes and not self._card.has_clusters:
            token_quantizer("fp8", True, rotates)((m, parts), 32 * QUANTIZER_WARPS, (*tensors, groups))
            return out, scales
        blocks = min(MOST_SPLITS, groups) if quantizes else ceil(groups / _ROTATING_WARPS)
        prologue_kernel(rotates, quantizes, tokens, for_quantizer and self._card.is_volta)(
            (blocks, ceil(m / tokens), parts),
            32 * ceil(groups / blocks),
            (*tensors, m, groups),
            cluster=blocks if quantizes else 1,
            overlap=self._overlaps,
        )
        return out, scales
