"""Our CUDA C++ kernels: 4-bit weights, decoded in registers for bfloat16 tensor cores."""

from functools import partial

from quantbench.formats.linear import Linear
from quantbench.kernels.cuda import paro
from quantbench.kernels.cuda.experts import GroupedExperts
from quantbench.kernels.cuda.product import LinearProduct
from quantbench.kernels.registry import Call, kernel, paro_role
from quantbench.kernels.targets import AMPERE_ON
from quantbench.operations.moe.layer import MoeLayer

_MMA = "mma.sync.aligned.m16n8k16.row.col.f32.bf16"
_HOPPER_ON = ("sm90", "sm100", "sm120")  # these have clusters, and can overlap launches

_from_ampere = partial(kernel, targets=AMPERE_ON, mma=_MMA)
from_hopper = partial(kernel, targets=_HOPPER_ON, mma=_MMA)
paro_mxfp4 = from_hopper(formats=["paro_mxfp4"], activations="bf16:e4m3/token")


@_from_ampere(formats=["int4"])
def cuda_int4(layer: Linear) -> Call:
    return LinearProduct(layer, overlaps=False)


@_from_ampere(formats=["mxfp4"])
def cuda_mxfp4(layer: Linear) -> Call:
    return LinearProduct(layer, overlaps=False)


@_from_ampere(formats=["nvfp4"])
def cuda_nvfp4(layer: Linear) -> Call:
    return LinearProduct(layer, overlaps=False)


@paro_role("paro_int4")
@_from_ampere(formats=["paro_int4"])
def cuda_paro_int4(layer: Linear) -> Call:
    return paro.int4(layer, overlaps=False)


@paro_role("two-pass")
@paro_mxfp4
def cuda_paro_mxfp4_two_pass(layer: Linear) -> Call:
    return paro.two_pass(layer, overlaps=False)


@paro_role("fused")
@paro_mxfp4
def cuda_paro_mxfp4_fused(layer: Linear) -> Call:
    return paro.fused(layer, overlaps=False)


@paro_role("single")
@paro_mxfp4
def cuda_paro_mxfp4_single(layer: Linear) -> Call:
    return paro.single(layer, overlaps=False)


@_from_ampere(op="moe", formats=["int4"])
def cuda_moe_int4(layer: MoeLayer) -> Call:
    return GroupedExperts(layer)


@_from_ampere(op="moe", formats=["mxfp4"])
def cuda_moe_mxfp4(layer: MoeLayer) -> Call:
    return GroupedExperts(layer)


@_from_ampere(op="moe", formats=["nvfp4"])
def cuda_moe_nvfp4(layer: MoeLayer) -> Call:
    return GroupedExperts(layer)
