"""The CPU products that torch ships."""

import warnings

import torch

from quantbench.errors import Unsupported
from quantbench.formats.linear import Linear
from quantbench.kernels.merging import channel_scales, require_multiples, stacked, tinygemm_operands
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.targets import CPU


def _dense(layer: Linear) -> Call:
    weight = stacked(layer, "values")
    return lambda x: torch.nn.functional.linear(x, weight)


@kernel(formats=["dense"], targets=[CPU], dtype=torch.float32)
def torch_dense_fp32(layer: Linear) -> Call:
    return _dense(layer)


@kernel(formats=["dense"], targets=[CPU], dtype=torch.bfloat16, is_slow=True)
def torch_dense_bf16(layer: Linear) -> Call:
    return _dense(layer)


@kernel(formats=["int4"], targets=[CPU], dtype=torch.bfloat16, is_slow=True)
def torch_int4(layer: Linear) -> Call:
    require_multiples(layer, k=32, n=16)
    codes, scales, group, order = tinygemm_operands(layer)
    packed = torch._convert_weight_to_int4pack_for_cpu(codes.int().contiguous(), 1)
    return lambda x: torch._weight_int4pack_mm_for_cpu(x if order is None else x[:, order], packed, group, scales)


@kernel(formats=["int8"], targets=[CPU], dtype=torch.bfloat16, is_slow=True)
def torch_int8(layer: Linear) -> Call:
    require_multiples(layer, k=16, n=1)  # its vector loop has no tail
    codes, scales = stacked(layer, "codes"), channel_scales(layer).bfloat16()
    return lambda x: torch._weight_int8pack_mm(x, codes, scales)


@kernel(formats=["int8"], targets=[CPU], dtype=torch.float32, activations="uint7/tensor")
def torch_fbgemm_int8(layer: Linear) -> Call:
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        raise Unsupported("this build of torch has no fbgemm")
    scales = channel_scales(layer).double()
    with warnings.catch_warnings(action="ignore"):  # torch has deprecated quantized tensors
        weight = torch._make_per_channel_quantized_tensor(
            stacked(layer, "codes"), scales, torch.zeros(len(scales), dtype=torch.int64), 0
        )
        packed = torch.ops.quantized.linear_prepack(weight, None)
    # The reduced range keeps AVX2's 16-bit sums from saturating.
    return lambda x: torch.ops.quantized.linear_dynamic(x, packed, True)
