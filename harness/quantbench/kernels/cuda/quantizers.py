"""The products that take codes on both sides, each after the launch that quantizes x."""

from functools import cache
from math import ceil

import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.linear import Linear
from quantbench.formats.schemes import WHOLE
from quantbench.kernels.cuda.packing import TILE_K, TileFormat
from quantbench.kernels.cuda.product import ALL_SHARED, LinearProduct, require_int32
from quantbench.kernels.cuda.tiling import MOST_SPLITS
from quantbench.kernels.merging import nvfp4_input_scales
from quantbench.kernels.nvrtc.kernel import CudaKernel, cuda_kernel
from quantbench.kernels.registry import Call

QUANTIZER_WARPS = 16
_LONGEST_INT32_SUM = 2**31 // (128 * 127)
_TILES_OF_A_BLOCK = 2 * QUANTIZER_WARPS  # of one token's 128 k, at a time
_TURNS_OF_A_CLUSTER = 8  # before another is added
_MOST_CLUSTERS = 16  # each reads all of x, to find its largest value


@cache
def token_quantizer(base: str, for_paroquant: bool = False, rotates: bool = False) -> CudaKernel:
    defines = {"FORMAT": base.upper(), "GROUP": WHOLE, "FOR_PAROQUANT": for_paroquant, "ROTATES": rotates}
    defines["WARPS"] = QUANTIZER_WARPS
    return cuda_kernel("source/token_quantizer.cu", "quantize_tokens", defines, shared_carveout=ALL_SHARED)


@cache
def block_quantizer(base: str, group: int, finds_scale: bool) -> CudaKernel:
    defines = {"FORMAT": base.upper(), "GROUP": group, "FINDS_SCALE": finds_scale}
    defines |= {"WARPS": QUANTIZER_WARPS, "CLUSTER": MOST_SPLITS}
    return cuda_kernel("source/block_quantizer.cu", "quantize_blocks", defines, shared_carveout=ALL_SHARED)


def w8a8(layer: Linear) -> Call:
    if layer.format == "int8" and layer.parts[0].scheme.block[1] == WHOLE and layer.in_features > _LONGEST_INT32_SUM:
        raise Unsupported(f"sums in int32, which holds a K of up to {_LONGEST_INT32_SUM}")
    product = LinearProduct(layer, overlaps=False, takes_codes=True)

    def call(x: Tensor) -> Tensor:
        (codes, scales), (m, k) = _room_for(x, product.format, inputs=1), x.shape
        arguments = None, None, x.contiguous(), codes, scales, k // TILE_K
        token_quantizer(product.format.base)(m, 32 * QUANTIZER_WARPS, arguments)
        return product(codes, scales)

    return call


def w4a4(layer: Linear) -> Call:
    is_nvfp4, input_scales = layer.format == "nvfp4", _stored_input_scales(layer)
    inputs, finds_scale = 1 if input_scales is None else len(input_scales), is_nvfp4 and input_scales is None
    product = LinearProduct(layer, overlaps=False, takes_codes=True, has_own_inputs=inputs > 1)
    quantize = block_quantizer(product.format.base, product.format.group, finds_scale)

    def call(x: Tensor) -> Tensor:
        m, k_tiles = len(x), x.shape[1] // TILE_K
        require_int32(tiles_of_x=m * k_tiles)
        codes, scales = _room_for(x, product.format, inputs)
        blocks, cluster = ceil(m * k_tiles / _TILES_OF_A_BLOCK), MOST_SPLITS if finds_scale else 1
        if finds_scale:
            blocks = cluster * min(ceil(blocks / (cluster * _TURNS_OF_A_CLUSTER)), _MOST_CLUSTERS)
        arguments = x.contiguous(), input_scales, codes, scales, m, k_tiles
        quantize((blocks, inputs), 32 * QUANTIZER_WARPS, arguments, cluster=cluster)
        return product(codes, scales if is_nvfp4 else None)

    return call


def _stored_input_scales(layer: Linear) -> Tensor | None:
    """NVFP4's: [1] if all parts agree, else [parts]"""
    stored = [part.weight.input_scale for part in layer.parts if part.weight.input_scale is not None]
    return nvfp4_input_scales(layer)(stored[0]) if stored and layer.format == "nvfp4" else None


def _room_for(x: Tensor, tile_format: TileFormat, inputs: int) -> tuple[Tensor, Tensor]:
    m, k = x.shape
    codes = x.new_empty(inputs, k // TILE_K, m, tile_format.token_bytes, dtype=torch.uint8)
    return codes, x.new_empty(inputs, m, dtype=torch.float32)
