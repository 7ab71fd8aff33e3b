"""The launch of product.cu for a linear layer."""

import math
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.linear import Linear
from quantbench.kernels.cuda.packing import TILE_K, TILE_ROWS, MmaOperands, TileFormat, pack_weight
from quantbench.kernels.cuda.tiling import MOST_TOKENS, Card, ProductTiling, choose_tiling
from quantbench.kernels.merging import require_multiples
from quantbench.kernels.nvrtc.kernel import CudaKernel, cuda_kernel

# Alike for every kernel, since two that divide L1 differently cannot share a processor.
ALL_SHARED = 100
MMA = "mma.sync.aligned.m16n8k16.row.col.f32.bf16"  # what the bfloat16 product must compile to

_MOST_INPUTS = 3
_NEVER = 2**31 - 1  # as the first row of an input that is not there
_MOST_BLOCKS = 65535  # along a grid's y and z


@cache
def product_kernel(
    tile_format: TileFormat, block: tuple[int, ...], token_tiles: int, tokens: str, **routed: object
) -> CudaKernel:
    """`block` is a tiling without its splits. `tokens` is one of the kinds that product.cu names."""
    defines = dict(zip(("ROW_TILES", "ROW_WARPS", "K_WARPS", "STAGES"), block, strict=True))
    layout = {"FORMAT": tile_format.base.upper(), "GROUP": tile_format.group, "OPERANDS": tile_format.operands.upper()}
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
    def __init__(self, layer: Linear, overlaps: bool, takes_codes: bool = False, has_own_inputs: bool = False) -> None:
        """Each part has its own x if it has its own rotation, and with `has_own_inputs`."""
        require_multiples(layer, k=TILE_K, n=TILE_ROWS)
        self._n, self._k, self._overlaps = layer.out_features, layer.in_features, overlaps
        require_indexable(self._n, self._k)
        apart = [part for part in layer.parts[:-1] if part.rotation or has_own_inputs]
        self._input_starts = list(accumulate(part.weight.shape[0] for part in apart))
        if len(apart) >= _MOST_INPUTS or math.gcd(*self._input_starts) % TILE_ROWS:
            parts = "parts whose input scales differ" if has_own_inputs else "rotated parts"
            raise Unsupported(f"takes at most {_MOST_INPUTS} {parts}, each with a multiple of {TILE_ROWS} rows")
        self._card = Card.at_hand()
        operands: MmaOperands = "codes" if takes_codes else "float16" if self._card.is_volta else "bfloat16"
        self._weight = pack_weight(layer, operands=operands)
        self.format = self._weight.format
        self._tilings: dict[int, ProductTiling] = {}

    def tiling_for(self, m: int) -> ProductTiling:
        if m not in self._tilings:
            tokens, row_unit = min(m, self.format.most_tokens), math.gcd(*self._input_starts)
            rows = self._n * math.ceil(m / tokens)
            sizes = self.format.tile_bytes, rows, self._k, tokens, row_unit, self.format.token_bytes
            self._tilings[m] = choose_tiling(self._card, *sizes)
        return self._tilings[m]

    def __call__(self, x: Tensor, x_scales: Tensor | None = None, tiling: ProductTiling | None = None) -> Tensor:
        """[M, K], [inputs, M, K] or a quantizer's codes [inputs, K/128, M, bytes], and float32 [inputs, M] -> [M, N]"""
        m = x.shape[-2]
        tokens, token_blocks = min(m, self.format.most_tokens), math.ceil(m / self.format.most_tokens)
        require_blocks(token_blocks)
        out = x.new_empty(m, self._n, dtype=torch.float16 if self._card.is_volta else torch.bfloat16)
        tiling = tiling or self.tiling_for(m)
        kind = "ONE_BLOCK" if token_blocks == 1 else "MANY_BLOCKS"
        second_input, third_input = [*self._input_starts, _NEVER, _NEVER][:2]
        sizes = m, self._n, self._k // TILE_K, second_input, third_input
        product_kernel(self.format, tiling[:4], math.ceil(tokens / 8), kind)(
            (math.ceil(self._n / tiling.rows), tiling.splits, token_blocks),
            tiling.threads,
            (*self._weight.tensors, x.contiguous(), x_scales, out, *sizes, int(self._overlaps)),
            shared_mem=tiling.shared_bytes(self.format.tile_bytes, tokens, self.format.token_bytes),
            cluster=(1, tiling.splits, 1),
            overlap=self._overlaps,
        )
        return out
