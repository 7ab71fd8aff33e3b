"""The GPU products that torch ships. Our Triton quantizers feed them, so both sides pay the same for x."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import ScalingType, SwizzleType, pad

from quantbench.formats.elements import pack_nibbles
from quantbench.formats.linear import Linear
from quantbench.kernels.merging import (
    block_scales,
    channel_scales,
    nvfp4_input_scale,
    require_multiples,
    shared_scale,
    stacked,
    tinygemm_operands,
)
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.swizzle import swizzled_matrix
from quantbench.kernels.targets import ADA_ON, AMPERE_ON, GPU_TARGETS
from quantbench.kernels.triton import token_steps, triton_module

_INT_MM_ROWS = 32  # it refuses 16 or fewer
_BLOCK_SCALED_ROWS = 4  # cuBLAS wants each column of scales to start on 16 bytes
_E4M3, _E8M0, _FP4 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2


@kernel(formats=["dense"], targets=GPU_TARGETS)
def torch_cublas(layer: Linear) -> Call:
    weight = stacked(layer, "values")
    return lambda x: functional.linear(x, weight)


@kernel(formats=["int4", "mxfp4", "nvfp4", "paro_int4"], targets=GPU_TARGETS)
def torch_decode_cublas(layer: Linear) -> Call:
    """For prefill, where decoding all the weights on every call costs little beside the product."""
    stored = triton_module("around_cublas").StoredLayer(layer)
    if layer.parts[0].rotation is None:
        return lambda x: functional.linear(x, stored.decode(x.dtype))
    rotations, sizes = triton_module("rotations").Rotations(layer), [part.weight.shape[0] for part in layer.parts]

    def call(x: Tensor) -> Tensor:
        y = x.new_empty(len(x), sum(sizes))
        parts = zip(rotations.rotate(x), stored.decode(x.dtype).split(sizes), y.split(sizes, dim=1), strict=True)
        for rotated, weight, columns in parts:
            torch.mm(rotated, weight.T, out=columns)
        return y

    return call


def _scaled_by_row(layer: Linear, use_fast_accum: bool) -> Call:
    require_multiples(layer, k=16, n=16)
    steps, codes, scales = token_steps(), stacked(layer, "codes"), channel_scales(layer)[None].contiguous()

    def call(x: Tensor) -> Tensor:
        tokens = steps.quantize_per_token(x[None], "fp8")
        left, by_token = tokens.values[0].view(_E4M3), tokens.scales.view(-1, 1)
        return torch._scaled_mm(left, codes.T, by_token, scales, out_dtype=x.dtype, use_fast_accum=use_fast_accum)

    return call


@kernel(formats=["fp8"], targets=[*ADA_ON, "gfx1201"], activations="e4m3/token")
def torch_scaled_mm_fp8(layer: Linear) -> Call:
    return _scaled_by_row(layer, use_fast_accum=False)


@kernel(formats=["fp8"], targets=ADA_ON, activations="e4m3/token", accumulate="fp8_fast")
def torch_scaled_mm_fp8_fast(layer: Linear) -> Call:
    return _scaled_by_row(layer, use_fast_accum=True)


@kernel(formats=["fp8:tensor"], targets=[*ADA_ON, "gfx1201"], activations="e4m3/tensor")
def torch_scaled_mm_fp8_tensor(layer: Linear) -> Call:
    require_multiples(layer, k=16, n=16)
    steps, codes, (scale, mend) = token_steps(), stacked(layer, "codes"), shared_scale(layer, "scales")

    def call(x: Tensor) -> Tensor:
        tokens = steps.quantize_per_token(x[None], "fp8", amax=torch.linalg.vector_norm(x, torch.inf))
        left = tokens.values[0].view(_E4M3)
        return mend(torch._scaled_mm(left, codes.T, tokens.scales[0, :1], scale, out_dtype=x.dtype))

    return call


@kernel(formats=["fp8:block"], targets=["sm90"], activations="e4m3/128")
def torch_scaled_mm_fp8_block(layer: Linear) -> Call:
    steps, codes, scales = token_steps(), stacked(layer, "codes"), block_scales(layer)
    scales = pad(scales, (0, -scales.shape[1] % _BLOCK_SCALED_ROWS)).T

    def call(x: Tensor) -> Tensor:
        tokens = steps.quantize_per_block(x, "fp8", order="columns", row_multiple=_BLOCK_SCALED_ROWS)
        scaling = tokens.scales[0], ScalingType.BlockWise1x128, scales, ScalingType.BlockWise128x128
        return functional.scaled_mm(tokens.values[0].view(_E4M3), codes.T, *scaling, output_dtype=x.dtype)[: len(x)]

    return call


@kernel(formats=["int8"], targets=AMPERE_ON, activations="int8/token")
def torch_int_mm(layer: Linear) -> Call:
    require_multiples(layer, k=8, n=8)
    steps, codes, scales = token_steps(), stacked(layer, "codes"), channel_scales(layer).contiguous()
    scale_sums = triton_module("around_cublas").scale_sums

    def call(x: Tensor) -> Tensor:
        tokens = steps.quantize_per_token(x[None], "int8", row_multiple=_INT_MM_ROWS)
        return scale_sums(torch._int_mm(tokens.values[0].view(torch.int8), codes.T), tokens.scales[0], scales, x.dtype)

    return call


@kernel(formats=["int4"], targets=AMPERE_ON)
def torch_tinygemm(layer: Linear) -> Call:
    require_multiples(layer, k=32, n=8)
    codes, scales, group, order = tinygemm_operands(layer)
    inner_k_tiles = next(tiles for tiles in (8, 4, 2) if layer.in_features % (16 * tiles) == 0)
    even_k_high = pack_nibbles(codes.unflatten(1, (-1, 2)).flip(-1).flatten(1))
    packed = torch._convert_weight_to_int4pack(even_k_high, inner_k_tiles)
    return lambda x: torch._weight_int4pack_mm(x if order is None else x[:, order], packed, group, scales)


# torch has MXFP4 for data-centre Blackwell only.
@kernel(formats=["mxfp4"], targets=["sm100"], activations="mxfp4")
def torch_scaled_mm_mxfp4(layer: Linear) -> Call:
    require_multiples(layer, k=32, n=16)
    steps, codes = token_steps(), stacked(layer, "codes").view(_FP4)
    scales = swizzled_matrix(stacked(layer, "scales")).view(_E8M0)
    recipe, swizzle = ScalingType.BlockWise1x32, SwizzleType.SWIZZLE_32_4_4

    def call(x: Tensor) -> Tensor:
        tokens = steps.quantize_per_block(x, "mxfp4", order="swizzled")
        scaling = tokens.scales[0].view(_E8M0), recipe, scales, recipe, swizzle, swizzle
        return functional.scaled_mm(tokens.values[0].view(_FP4), codes.T, *scaling, output_dtype=x.dtype)

    return call


@kernel(formats=["nvfp4"], targets=["sm100", "sm120"], activations="nvfp4")
def torch_scaled_mm_nvfp4(layer: Linear) -> Call:
    require_multiples(layer, k=32, n=16)
    steps, codes, input_scale = token_steps(), stacked(layer, "codes").view(_FP4), nvfp4_input_scale(layer)
    global_scale, mend = shared_scale(layer, "global_scale")
    scales = [swizzled_matrix(stacked(layer, "scales")).view(_E4M3), global_scale]
    recipes = [ScalingType.BlockWise1x16, ScalingType.TensorWise]
    swizzles = [SwizzleType.SWIZZLE_32_4_4, SwizzleType.NO_SWIZZLE]

    def call(x: Tensor) -> Tensor:
        tokens = steps.quantize_per_block(x, "nvfp4", input_scale(x), order="swizzled")
        scaling = [tokens.scales[0].view(_E4M3), tokens.factors], recipes, scales, recipes, swizzles, swizzles
        return mend(functional.scaled_mm(tokens.values[0].view(_FP4), codes.T, *scaling, output_dtype=x.dtype))

    return call
