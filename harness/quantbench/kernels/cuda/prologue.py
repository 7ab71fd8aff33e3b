"""The launches of prologue.cu: ParoQuant's rotation, quantizing tokens to E4M3, or both."""

from functools import cache
from math import ceil

import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.linear import Linear
from quantbench.kernels.cuda.packing import TILE_K, pack_rotation
from quantbench.kernels.cuda.product import ALL_SHARED, require_blocks, require_int32
from quantbench.kernels.cuda.tiling import MOST_SPLITS
from quantbench.kernels.nvrtc.kernel import CudaKernel, cuda_kernel

_MOST_WARPS = 16
_ROTATING_WARPS = 4  # in a block that needs no cluster
_LONGEST_QUANTIZED = MOST_SPLITS * _MOST_WARPS * TILE_K  # a token is one cluster's, with a warp for each group


@cache
def prologue_kernel(rotates: bool, quantizes: bool, tokens: int) -> CudaKernel:
    defines = {"ROTATES": rotates, "QUANTIZES": quantizes, "TOKENS": tokens}
    return cuda_kernel("source/prologue.cu", "prologue", defines, shared_carveout=ALL_SHARED)


class Prologue:
    def __init__(self, layer: Linear, overlaps: bool) -> None:
        tables = [pack_rotation(part.rotation) for part in layer.parts if part.rotation]
        self._tables = [torch.stack(by_part) for by_part in zip(*tables, strict=True)]
        self._parts, self._overlaps = len(tables), overlaps

    def __call__(self, x: Tensor, rotates: bool, quantizes: bool) -> tuple[Tensor, Tensor | None]:
        """[M, K] if it rotates, else [parts, M, K] -> bfloat16 [parts, M, K], and the tokens' scales [parts, M]"""
        (m, k), parts = x.shape[-2:], self._parts
        if quantizes and k > _LONGEST_QUANTIZED:
            raise Unsupported(f"quantizes tokens only up to K={_LONGEST_QUANTIZED}")
        groups, tokens = k // TILE_K, 1 if m <= 8 else 2 if m <= 16 else 4
        require_int32(quadruples_of_rotated_values=parts * m * k // 4)
        require_blocks(ceil(m / tokens))
        blocks = min(MOST_SPLITS, groups) if quantizes else ceil(groups / _ROTATING_WARPS)
        out = x.new_empty(parts, m, k)
        scales = x.new_empty(parts, m, dtype=torch.float32) if quantizes else None
        prologue_kernel(rotates, quantizes, tokens)(
            (blocks, ceil(m / tokens), parts),
            32 * ceil(groups / blocks),
            (*self._tables, x.contiguous(), out, scales, m, groups),
            cluster=blocks if quantizes else 1,
            overlap=self._overlaps,
        )
        return out, scales
