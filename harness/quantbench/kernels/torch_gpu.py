"""The GPU products that torch ships. Our Triton quantizers feed them, so both sides pay the same for x."""

from typing import Any

import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.elements import pack_nibbles
from quantbench.formats.linear import Linear
from quantbench.kernels.merging import channel_scales, nvfp4_input_scales, require_multiples, stacked, tinygemm_operands
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.swizzle import swizzle_scales
from quantbench.kernels.triton_kernels import token_steps
from quantbench.targets import GPU_TARGETS

_AMPERE_ON = ("sm80", "sm89", "sm90", "sm100", "sm120")
_INT_MM_ROWS = 32  # it refuses 16 or fewer
_FP4 = torch.float4_e2m1fn_x2


@kernel(formats=["dense"], targets=GPU_TARGETS)
def torch_cublas(layer: Linear) -> Call:
    weight = stacked(layer, "values")
    return lambda x: torch.nn.functional.linear(x, weight)


@kernel(formats=["fp8"], targets=["sm89", "sm90", "sm100", "sm120", "gfx1201"], activations="e4m3/token")
def torch_scaled_mm_fp8(layer: Linear) -> Call:
    require_multiples(layer, k=16, n=16)
    steps, codes, scales = token_steps(), stacked(layer, "codes"), channel_scales(layer)[None].contiguous()

    def call(x: Tensor) -> Tensor:
        tokens = steps.quantize_per_token(x[None], "fp8")
        left = tokens.values[0].view(torch.float8_e4m3fn)
        return torch._scaled_mm(left, codes.T, tokens.scales.view(-1, 1), scales, out_dtype=x.dtype)

    return call


@kernel(formats=["int8"], targets=_AMPERE_ON, activations="int8/token")
def torch_int_mm(layer: Linear) -> Call:
    require_multiples(layer, k=8, n=8)
    steps, codes, scales = token_steps(), stacked(layer, "codes"), channel_scales(layer)

    def call(x: Tensor) -> Tensor:
        tokens = steps.quantize_per_token(x[None], "int8")
        left = tokens.values[0].view(torch.int8)
        if padding := -len(x) % _INT_MM_ROWS:
            left = torch.nn.functional.pad(left, (0, 0, 0, padding))
        return (torch._int_mm(left, codes.T)[: len(x)] * tokens.scales.view(-1, 1) * scales).to(x.dtype)

    return call


@kernel(formats=["int4"], targets=_AMPERE_ON)
def torch_tinygemm(layer: Linear) -> Call:
    require_multiples(layer, k=32, n=8)
    codes, scales, group, order = tinygemm_operands(layer)
    inner_k_tiles = next(tiles for tiles in (8, 4, 2) if layer.in_features % (16 * tiles) == 0)
    even_k_high = pack_nibbles(codes.unflatten(1, (-1, 2)).flip(-1).flatten(1))
    packed = torch._convert_weight_to_int4pack(even_k_high, inner_k_tiles)
    return lambda x: torch._weight_int4pack_mm(x if order is None else x[:, order], packed, group, scales)


# cuBLAS has MXFP4 for data-centre Blackwell only.
@kernel(formats=["mxfp4"], targets=["sm100"], activations="mxfp4")
def torch_scaled_mm_mxfp4(layer: Linear) -> Call:
    require_multiples(layer, k=32, n=16)
    steps, codes = token_steps(), stacked(layer, "codes").view(_FP4)
    scales = swizzle_scales(stacked(layer, "scales")).view(torch.float8_e8m0fnu)

    def call(x: Tensor) -> Tensor:
        tokens = steps.quantize_per_block(x, "mxfp4")
        x_scales = swizzle_scales(tokens.scales[0]).view(torch.float8_e8m0fnu)
        return torch._scaled_mm(tokens.values[0].view(_FP4), codes.T, x_scales, scales, out_dtype=x.dtype)

    return call


@kernel(formats=["nvfp4"], targets=["sm100", "sm120"], activations="nvfp4")
def torch_scaled_mm_nvfp4(layer: Linear) -> Call:
    require_multiples(layer, k=32, n=16)
    weights: list[Any] = [part.weight for part in layer.parts]
    steps, codes, input_scales = token_steps(), stacked(layer, "codes").view(_FP4), nvfp4_input_scales(layer)
    if len({None if weight.input_scale is None else float(weight.input_scale) for weight in weights}) > 1:
        raise Unsupported("needs one input scale for all parts")
    scales = swizzle_scales(stacked(layer, "scales").view(torch.uint8)).view(torch.float8_e4m3fn)
    global_scales = torch.cat([weight.global_scale.expand(weight.shape[0]) for weight in weights])  # [N]

    def call(x: Tensor) -> Tensor:
        tokens = steps.quantize_per_block(x, "nvfp4", input_scales(x)[:1])
        x_scales = swizzle_scales(tokens.scales[0]).view(torch.float8_e4m3fn)
        # The call knows no global scales.
        unscaled = torch._scaled_mm(tokens.values[0].view(_FP4), codes.T, x_scales, scales, out_dtype=x.dtype)
        return (unscaled * (global_scales * tokens.factors)).to(x.dtype)

    return call
