"""vLLM's Marlin, Machete and CUTLASS products, prepared by its own code and fed by its own quantizers."""

import inspect
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from quantbench.errors import Unsupported, first_line
from quantbench.formats.linear import Linear
from quantbench.formats.schemes import WHOLE
from quantbench.kernels.merging import (
    block_scales,
    channel_scales,
    dividing_group,
    int4_groups,
    nvfp4_factors,
    refuse_act_order,
    require_multiples,
    scales_by_row,
    shared_scale,
    stacked,
)
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.swizzle import swizzled_matrix
from quantbench.kernels.targets import ADA_ON, AMPERE_ON, HOPPER_ON

_UTILS = "model_executor.layers.quantization.utils"
_DTYPE = torch.bfloat16
_ONE_GROUP = -1
_LOCKS_PER_PROCESSOR = 4


def _vllm(module: str) -> Any:
    try:
        return import_module(f"vllm.{module}")
    except ImportError as error:
        raise Unsupported(f"vllm.{module} cannot be imported ({first_line(error)})") from None


def _marlin_utils() -> Any:
    utils = _vllm(f"{_UTILS}.marlin_utils")
    if (
        not hasattr(utils, "marlin_padded_nk")
        or "g_idx" in inspect.signature(utils.apply_gptq_marlin_linear).parameters
    ):
        raise Unsupported("this release of vLLM has other arguments for Marlin: install 0.35 or later")
    return utils


def _workspace(like: Tensor) -> Tensor:
    return _marlin_utils().marlin_make_workspace_new(like.device, _LOCKS_PER_PROCESSOR)


def _int4_type(layer: Linear) -> Any:
    types = _vllm("scalar_type").scalar_types
    return types.uint4 if layer.parts[0].scheme.zero_bits else types.uint4b8


def _int4_words(layer: Linear) -> Tensor:
    """int32 [K/8, N], column-major"""
    refuse_act_order(layer)
    return stacked(layer, "codes").view(torch.int32).T


def _as_module(layer: Linear, **tensors: Tensor) -> Any:
    """What vLLM's `prepare_*_layer_for_marlin` functions change in place."""
    module: Any = nn.Module()
    module.input_size_per_partition, module.output_size_per_partition = layer.in_features, layer.out_features
    module.params_dtype = module.orig_dtype = _DTYPE
    for name, tensor in tensors.items():
        module.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    return module


@kernel(formats=["int4"], targets=AMPERE_ON)
def vllm_marlin_int4(layer: Linear) -> Call:
    require_multiples(layer, k=8, n=1)
    utils, words, scheme = _marlin_utils(), _int4_words(layer), layer.parts[0].scheme
    group = _ONE_GROUP if scheme.block[1] == WHOLE else dividing_group(layer, (128, 64, 32))
    padded_n, padded_k = utils.marlin_padded_nk(layer.out_features, layer.in_features, group)
    sizes = layer.out_features, layer.in_features, padded_n, padded_k
    by_group = int4_groups(layer, layer.in_features if group == _ONE_GROUP else group)
    scales, zeros = (utils.marlin_pad_scales(tensor.T.contiguous(), *sizes, group) for tensor in by_group)
    words = utils.marlin_pad_qweight(words.contiguous(), *sizes)
    return partial(
        utils.apply_gptq_marlin_linear,
        weight=_vllm("_custom_ops").gptq_marlin_repack(words, size_k=padded_k, size_n=padded_n, num_bits=4),
        weight_scale=utils.marlin_permute_scales(scales.to(_DTYPE), padded_k, padded_n, group),
        weight_zp=utils.marlin_zero_points(zeros, len(zeros), padded_n, 4) if scheme.zero_bits else words.new_empty(0),
        workspace=_workspace(words),
        wtype=_int4_type(layer),
        output_size_per_partition=layer.out_features,
        input_size_per_partition=layer.in_features,
    )


# Its packing makes zeros of the NVFP4 scales that are under 2^-6 beside one of 448.
@kernel(formats=["mxfp4", "nvfp4"], targets=AMPERE_ON, refuses=["subnormal_scales", "scale_spread"])
def vllm_marlin_fp4(layer: Linear) -> Call:
    tensors = {"weight": stacked(layer, "codes"), "weight_scale": stacked(layer, "scales")}
    mend = None
    if layer.format == "nvfp4":
        tensors["weight_global_scale"], mend = shared_scale(layer, "global_scale")
    workspace, module = _workspace(tensors["weight"]), _as_module(layer, **tensors)
    utils = _vllm(f"{_UTILS}.marlin_utils_fp4")
    utils.prepare_fp4_layer_for_marlin(module)
    product = partial(
        utils.apply_fp4_marlin_linear,
        weight=module.weight,
        weight_scale=module.weight_scale,
        weight_global_scale=getattr(module, "weight_global_scale", None),
        workspace=workspace,
        size_n=layer.out_features,
        size_k=layer.in_features,
    )
    return (lambda x: mend(product(x))) if mend else product


@kernel(formats=["fp8"], targets=AMPERE_ON)
def vllm_marlin_fp8(layer: Linear) -> Call:
    columns = layer.parts[0].scheme.block[1]
    if columns not in (WHOLE, 128):
        raise Unsupported("takes blocks that are 128 wide")
    require_multiples(layer, k=columns or 4, n=1)
    module = _as_module(layer, weight=stacked(layer, "codes"), weight_scale=scales_by_row(layer))
    # As blocks of one row, since a merged part need not end where a block does.
    module.weight_block_size = [1, columns] if columns else None
    workspace, utils = _workspace(module.weight), _vllm(f"{_UTILS}.marlin_utils_fp8")
    utils.prepare_fp8_layer_for_marlin(module, size_k_first=False)
    return partial(
        utils.apply_fp8_marlin_linear,
        weight=module.weight,
        weight_scale=module.weight_scale,
        workspace=workspace,
        size_n=layer.out_features,
        size_k=layer.in_features,
        bias=None,
    )


@kernel(formats=["int4"], targets=["sm90"], zero_points="premultiplied")
def vllm_machete_int4(layer: Linear) -> Call:
    require_multiples(layer, k=64, n=128)
    ops, group, code_type = _vllm("_custom_ops"), dividing_group(layer, (128, 64)), _int4_type(layer)
    scales, zeros = (tensor.T.contiguous().to(_DTYPE) for tensor in int4_groups(layer, group))
    return partial(
        ops.machete_mm,
        b_q=ops.machete_prepack_B(_int4_words(layer), a_type=_DTYPE, b_type=code_type, group_scales_type=_DTYPE),
        b_type=code_type,
        b_group_scales=scales,
        b_group_zeros=-scales * zeros if layer.parts[0].scheme.zero_bits else None,
        b_group_size=group,
    )


def _cutlass_ops(kind: str) -> Any:
    """`kind` ends the name of the question that vLLM answers for it."""
    ops, (major, minor) = _vllm("_custom_ops"), torch.cuda.get_device_capability()
    if not getattr(ops, f"cutlass_scaled_mm_supports_{kind}")(10 * major + minor):
        raise Unsupported(f"this build of vLLM has no CUTLASS {kind} product for sm{major}{minor}")
    return ops


def _cutlass(layer: Linear, ops: Any, quantize: Any, scales: Tensor) -> Call:
    require_multiples(layer, k=16, n=16)  # or vLLM silently runs a Triton kernel instead
    codes = stacked(layer, "codes")

    def call(x: Tensor) -> Tensor:
        x_codes, x_scales, *_ = quantize(x)
        return ops.cutlass_scaled_mm(x_codes, codes.T, scale_a=x_scales, scale_b=scales, out_dtype=x.dtype)

    return call


# On sm89 and sm90, vLLM chooses CUTLASS's FastAccum kernels.
@kernel(formats=["fp8"], targets=ADA_ON, activations="e4m3/token", accumulate="fp8_fast")
def vllm_cutlass_fp8(layer: Linear) -> Call:
    ops = _cutlass_ops("fp8")
    quantize = partial(ops.scaled_fp8_quant, use_per_token_if_dynamic=True)
    return _cutlass(layer, ops, quantize, channel_scales(layer)[:, None].contiguous())


@kernel(formats=["fp8:block"], targets=HOPPER_ON, activations="e4m3/128")
def vllm_cutlass_fp8_block(layer: Linear) -> Call:
    ops, quantize = _cutlass_ops("block_fp8"), _vllm(f"{_UTILS}.fp8_utils").per_token_group_quant_fp8
    by_block = partial(quantize, group_size=128, column_major_scales=True, use_ue8m0=False)
    return _cutlass(layer, ops, by_block, block_scales(layer).T)


@kernel(formats=["int8"], targets=["sm80", "sm89", "sm90"], activations="int8/token")
def vllm_cutlass_int8(layer: Linear) -> Call:
    ops = _vllm("_custom_ops")
    return _cutlass(layer, ops, ops.scaled_int8_quant, channel_scales(layer)[:, None].contiguous())


@kernel(formats=["nvfp4"], targets=["sm100", "sm120"], activations="nvfp4")
def vllm_cutlass_nvfp4(layer: Linear) -> Call:
    require_multiples(layer, k=32, n=32)
    ops, codes = _cutlass_ops("fp4"), stacked(layer, "codes")
    scales = swizzled_matrix(stacked(layer, "scales")).view(torch.float8_e4m3fn)
    global_scale, mend = shared_scale(layer, "global_scale")
    factors = nvfp4_factors(layer, global_scale)

    def call(x: Tensor) -> Tensor:
        inverse, alpha = factors(x)
        x_codes, x_scales = ops.scaled_fp4_quant(x, inverse)
        return mend(ops.cutlass_scaled_fp4_mm(x_codes, codes, x_scales, scales, alpha, x.dtype))

    return call
