"""The matrix products that torch ships."""

import warnings

import torch
from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.elements import unpack_nibbles
from quantbench.formats.linear import Linear
from quantbench.kernels.merging import channel_scales, dividing_group, int4_groups, stacked
from quantbench.kernels.registry import Call, kernel, slow
from quantbench.targets import CPU, GPU_TARGETS


def _dense(layer: Linear) -> Call:
    weight = stacked(layer, "values")
    return lambda x: torch.nn.functional.linear(x, weight)


@kernel(formats=["dense"], targets=[CPU], dtype=torch.float32)
def torch_dense_fp32(layer: Linear) -> Call:
    return _dense(layer)


@slow
@kernel(formats=["dense"], targets=[CPU], dtype=torch.bfloat16)
def torch_dense_bf16(layer: Linear) -> Call:
    return _dense(layer)


@kernel(formats=["dense"], targets=GPU_TARGETS)
def torch_cublas(layer: Linear) -> Call:
    return _dense(layer)


def act_order_permutation(layer: Linear) -> Tensor | None:
    """The order of columns that puts each group's together, as Marlin does for act-order weights."""
    scheme = layer.parts[0].scheme
    if not scheme.act_order:
        return None
    indices = [vars(part.weight)["group_index"] for part in layer.parts]
    groups, order = indices[0].sort(stable=True)
    in_order = torch.arange(len(groups), device=groups.device) // scheme.block[1]
    if not (groups == in_order).all() or not all(torch.equal(index, indices[0]) for index in indices):
        raise Unsupported("takes act-order only with whole groups, in one order for all parts")
    return order


def tinygemm_operands(layer: Linear) -> tuple[Tensor, Tensor, int, Tensor | None]:
    """Codes [N, K], scales and offsets [groups, N, 2], the group size, and the order of x's columns."""
    group = dividing_group(layer, (256, 128, 64, 32))
    order = act_order_permutation(layer)
    codes = unpack_nibbles(stacked(layer, "codes"))
    scales, zeros = int4_groups(layer, group)
    # torch computes (code - 8) * scale + offset.
    scales_and_offsets = torch.stack([scales, (8 - zeros.float()) * scales], dim=-1).transpose(0, 1)
    return codes if order is None else codes[:, order], scales_and_offsets.bfloat16().contiguous(), group, order


@slow
@kernel(formats=["int4"], targets=[CPU], dtype=torch.bfloat16)
def torch_int4(layer: Linear) -> Call:
    if layer.out_features % 16:
        raise Unsupported("needs N to be a multiple of 16")
    codes, scales, group, order = tinygemm_operands(layer)
    packed = torch._convert_weight_to_int4pack_for_cpu(codes.int().contiguous(), 1)
    return lambda x: torch._weight_int4pack_mm_for_cpu(x if order is None else x[:, order], packed, group, scales)


@slow
@kernel(formats=["int8"], targets=[CPU], dtype=torch.bfloat16)
def torch_int8(layer: Linear) -> Call:
    # Its vector loop has no tail, and reads past the end of a row.
    if layer.in_features % 16:
        raise Unsupported("needs K to be a multiple of 16")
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
