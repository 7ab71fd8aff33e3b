"""llama.cpp's CPU products. checkpoints/layouts/ggml.py draws their blocks. Q4_1 is Q4_0 with a float16 offset."""

import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.elements import unpack_nibbles
from quantbench.formats.linear import Linear
from quantbench.formats.schemes import WHOLE
from quantbench.kernels.merging import (
    by_row,
    channel_scales,
    refuse_act_order,
    require_multiples,
    scales_by_row,
    stacked,
)
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.targets import CPU
from quantbench.kernels.vendors.ggml.library import TensorType
from quantbench.kernels.vendors.ggml.product import GgmlProduct

_BLOCK = 32
_NVFP4_BLOCK, _NVFP4_GROUP = 64, 16
_Q8_0 = "int8/32:fp16"


@kernel(formats=["dense"], targets=[CPU], dtype=torch.bfloat16)
def ggml_bf16(layer: Linear) -> Call:
    values = stacked(layer, "values")
    if values.dtype != torch.bfloat16:
        raise Unsupported("takes bfloat16 weights")
    return GgmlProduct(TensorType.BF16, layer.in_features, values)


@kernel(formats=["fp8"], targets=[CPU], dtype=torch.float32)
def ggml_fp8(layer: Linear) -> Call:
    scales = channel_scales(layer)
    return GgmlProduct(TensorType.F8_E4M3, layer.in_features, stacked(layer, "codes"), scales)


@kernel(formats=["int8"], targets=[CPU], dtype=torch.float32, activations=_Q8_0)
def ggml_q8_0(layer: Linear) -> Call:
    require_multiples(layer, k=_BLOCK, n=1)
    codes, columns = stacked(layer, "codes").unflatten(1, (-1, _BLOCK)), layer.parts[0].scheme.block[1]
    if columns == WHOLE:  # float16 would round a channel's scale, so it multiplies y
        ones = torch.ones(*codes.shape[:2], 1, dtype=torch.float16)
        return GgmlProduct(TensorType.Q8_0, layer.in_features, _blocks(ones, codes), channel_scales(layer))
    if columns != _BLOCK:
        raise Unsupported(f"takes one scale per tensor, per channel or for {_BLOCK} weights")
    return GgmlProduct(TensorType.Q8_0, layer.in_features, _blocks(_float16(scales_by_row(layer)), codes))


@kernel(formats=["int4:g32:sym"], targets=[CPU], dtype=torch.float32, activations=_Q8_0)
def ggml_q4_0(layer: Linear) -> Call:
    refuse_act_order(layer)
    blocks = _blocks(_float16(stacked(layer, "scales")), _halves(layer, _BLOCK))
    return GgmlProduct(TensorType.Q4_0, layer.in_features, blocks)


# It is held to float16's limits, since that is the type of its offsets.
@kernel(formats=["int4:g32"], targets=[CPU], dtype=torch.float16, activations="q8_1/codes", zero_points="premultiplied")
def ggml_q4_1(layer: Linear) -> Call:
    refuse_act_order(layer)
    scales = stacked(layer, "scales")
    offsets = (-scales * stacked(layer, "zeros")).half().float()
    blocks = _blocks(_float16(scales), _float16(offsets), _halves(layer, _BLOCK))
    return GgmlProduct(TensorType.Q4_1, layer.in_features, blocks)


@kernel(formats=["mxfp4"], targets=[CPU], dtype=torch.float32, activations=_Q8_0)
def ggml_mxfp4(layer: Linear) -> Call:
    blocks = _blocks(stacked(layer, "scales")[..., None], _halves(layer, _BLOCK))
    return GgmlProduct(TensorType.MXFP4, layer.in_features, blocks)


@kernel(formats=["nvfp4"], targets=[CPU], dtype=torch.float32, activations=_Q8_0)
def ggml_nvfp4(layer: Linear) -> Call:
    require_multiples(layer, k=_NVFP4_BLOCK, n=1)
    scales = stacked(layer, "scales").view(torch.uint8)
    codes = _halves(layer, _NVFP4_GROUP) ^ (scales >> 7)[..., None] * 0x88  # ggml's scales have no sign
    shape = len(scales), layer.in_features // _NVFP4_BLOCK, -1
    blocks = _blocks((scales & 0x7F).reshape(shape), codes.reshape(shape))
    return GgmlProduct(TensorType.NVFP4, layer.in_features, blocks, by_row(layer, "global_scale"))


def _halves(layer: Linear, group: int) -> Tensor:
    """uint8 [N, K / group, group / 2]: a group's first half in the low nibbles, and its second in the high ones"""
    require_multiples(layer, k=group, n=1)
    low, high = unpack_nibbles(stacked(layer, "codes")).unflatten(1, (-1, 2, group // 2)).unbind(2)
    return low | high << 4


def _float16(values: Tensor) -> Tensor:
    """[N, blocks] -> [N, blocks, 1]"""
    if not (values.half().float().equal(values) and values.isfinite().all()):
        raise Unsupported("takes only scales and offsets that float16 holds")
    return values.half()[..., None]


def _blocks(*fields: Tensor) -> Tensor:
    """[N, blocks, ...] each -> uint8 [N, blocks, the bytes of all]"""
    return torch.cat([field.contiguous().view(torch.uint8) for field in fields], dim=2)
