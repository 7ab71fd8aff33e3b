"""The launch of product.cu for a linear layer."""

import math
from functools import cache
from itertools import accumulate

from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.linear import Linear
from quantbench.kernels.cuda.packing import TILE_K, TILE_ROWS, TileFormat, pack_weight
from quantbench.kernels.cuda.tiling import MOST_TOKENS, Card, ProductTiling, choose_tiling
from quantbench.kernels.merging import require_multiples
from quantbench.kernels.nvrtc.kernel import CudaKernel, cuda_kernel

# Alike for every kernel, since two that divide L1 differently cannot share a processor.
ALL_SHARED = 100
MMA = "mma.sync.aligned.m16n8k16.row.col.f32.bf16"  # what the product must compile to

_MOST_INPUTS = 3
_NEVER = 2**31 - 1  # as the first row of an input that is not there
_MOST_BLOCKS = 65535  # along a grid's y and z


@cache
def product_kernel(
    tile_format: TileFormat, block: tuple[int, ...], token_tiles: int, tokens: str, **routed: object
) -> CudaKernel:
    """`block` is a tiling without its splits. `tokens` is one of the kinds that product.cu names."""
    defines = dict(zip(("ROW_TILES", "ROW_WARPS", "K_WARPS", "STAGES"), block, strict=True))
    layout = {"FORMAT": tile_format.base.upper(), "GROUP": tile_format.group}
    own = {"TOKEN_TILES": token_tiles, "TOKENS": tokens}
    return cuda_kernel("source/product.cu", "product", defines | layout | own | routed, shared_carveout=ALL_SHARED)


def require_int32(**counts: int) -> None:
    for name, count in counts.items():
        if count >= 2**31:
            raise Unsupported(f"counts the {name.replace('_', ' ')} in 32 bits, and there are {count}")


def require_blocks(count: int) -> None:
    if count > _MOST_BLOCKS:
        raise Unsupported(f"M needs {count} blocks of tokens, and a grid has at most {_MOST_BLOCKS}")


def require_indexable(n: int, k: int) -> None:
    largest_block = 256  # rows; the last may reach past N
    require_int32(
        rows=n + largest_block,
        tiles_of_the_weights=n // TILE_ROWS * math.ceil(k / TILE_K),
        bytes_of_a_block_of_tokens=2 * MOST_TOKENS * k,
    )


class LinearProduct:
    def __init__(self, layer: Linear, overlaps: bool) -> None:
        """In a ParoQuant layer each part has its own input, since it has its own rotation."""
        require_multiples(layer, k=TILE_K, n=TILE_ROWS)
        self._n, self._k, self._overlaps = layer.out_features, layer.in_features, overlaps
        require_indexable(self._n, self._k)
        rotated = [part for part in layer.parts[:-1] if part.rotation]
        self._input_starts = list(accumulate(part.weight.shape[0] for part in rotated))
        if len(rotated) >= _MOST_INPUTS or math.gcd(*self._input_starts) % TILE_ROWS:
            raise Unsupported(f"takes at most {_MOST_INPUTS} rotated parts, each with a multiple of {TILE_ROWS} rows")
        self._card, self._weight = Card.at_hand(), pack_weight(layer)
        self._tilings: dict[int, ProductTiling] = {}

    def tiling_for(self, m: int) -> ProductTiling:
        if m not in self._tilings:
            rows, row_unit = self._n * math.ceil(m / MOST_TOKENS), math.gcd(*self._input_starts)
            tile_bytes = self._weight.format.tile_bytes
            self._tilings[m] = choose_tiling(self._card, tile_bytes, rows, self._k, min(m, MOST_TOKENS), row_unit)
        return self._tilings[m]

    def __call__(self, x: Tensor, x_scales: Tensor | None = None, tiling: ProductTiling | None = None) -> Tensor:
        """bfloat16 [M, K] or [parts, M, K], and float32 [parts, M] -> [M, N]"""
        m = x.shape[-2]
        tokens, token_blocks = min(m, MOST_TOKENS), math.ceil(m / MOST_TOKENS)
        require_blocks(token_blocks)
        tiling, weight, out = tiling or self.tiling_for(m), self._weight, x.new_empty(m, self._n)
        kind = "ONE_BLOCK" if token_blocks == 1 else "MANY_BLOCKS"
        second_input, third_input = [*self._input_starts, _NEVER, _NEVER][:2]
        sizes = m, self._n, self._k // TILE_K, second_input, third_input
        product_kernel(weight.format, tiling[:4], math.ceil(tokens / 8), kind)(
            (math.ceil(self._n / tiling.rows), tiling.splits, token_blocks),
            tiling.threads,
            (*weight.tensors, x.contiguous(), x_scales, out, *sizes, int(self._overlaps)),
            shared_mem=tiling.shared_bytes(weight.format.tile_bytes, tokens),
            cluster=(1, tiling.splits, 1),
            overlap=self._overlaps,
        )
        return out
