"""Our CUDA C++ kernels. They share one product, which decodes the weights or multiplies codes by codes."""

from quantbench.formats.linear import Linear
from quantbench.kernels.cuda import paro, quantizers
from quantbench.kernels.cuda.experts import GroupedExperts
from quantbench.kernels.cuda.product import MMA, LinearProduct
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.targets import ADA_ON, AMPERE_ON
from quantbench.operations.moe.layer import MoeLayer

_ALL = ("sm70", *AMPERE_ON)
_VOLTA_MMA = {"sm70": "mma.sync.aligned.m8n8k4.row.col.f32.f16"}
_DECODED_MMA = _VOLTA_MMA | dict.fromkeys(AMPERE_ON, MMA)


@kernel(formats=["int4"], targets=_ALL, mma=_DECODED_MMA)
def cuda_int4(layer: Linear) -> Call:
    return LinearProduct(layer, overlaps=False)


@kernel(formats=["mxfp4"], targets=_ALL, mma=_DECODED_MMA)
def cuda_mxfp4(layer: Linear) -> Call:
    return LinearProduct(layer, overlaps=False)


@kernel(formats=["nvfp4"], targets=_ALL, mma=_DECODED_MMA)
def cuda_nvfp4(layer: Linear) -> Call:
    return LinearProduct(layer, overlaps=False)


@kernel(formats=["mxfp4"], targets=["sm120"], activations="mxfp4", mma="kind::mxf4nvf4")
def cuda_mxfp4_w4a4(layer: Linear) -> Call:
    return quantizers.w4a4(layer)


@kernel(formats=["nvfp4"], targets=["sm120"], activations="nvfp4", mma="kind::mxf4nvf4")
def cuda_nvfp4_w4a4(layer: Linear) -> Call:
    return quantizers.w4a4(layer)


@kernel(
    formats=["fp8"],
    targets=["sm70", *ADA_ON],
    activations=dict.fromkeys(ADA_ON, "e4m3/token"),
    mma=_VOLTA_MMA | dict.fromkeys(ADA_ON, "e4m3.e4m3"),
)
def cuda_fp8(layer: Linear, target: str) -> Call:
    return LinearProduct(layer, overlaps=False) if target == "sm70" else quantizers.w8a8(layer)


@kernel(
    formats=["int8"],
    targets=_ALL,
    activations=dict.fromkeys(AMPERE_ON, "int8/token"),
    mma=_VOLTA_MMA | dict.fromkeys(AMPERE_ON, "s8.s8"),
)
def cuda_int8(layer: Linear, target: str) -> Call:
    return LinearProduct(layer, overlaps=False) if target == "sm70" else quantizers.w8a8(layer)


@kernel(formats=["paro_int4"], targets=_ALL, mma=_DECODED_MMA, paro_role="paro_int4")
def cuda_paro_int4(layer: Linear) -> Call:
    return paro.int4(layer, overlaps=False)


@kernel(formats=["paro_mxfp4"], targets=_ALL, activations=paro.TOKENS, mma=_DECODED_MMA, paro_role="two-pass")
def cuda_paro_mxfp4_two_pass(layer: Linear) -> Call:
    return paro.two_pass(layer, overlaps=False)


@kernel(formats=["paro_mxfp4"], targets=_ALL, activations=paro.TOKENS, mma=_DECODED_MMA, paro_role="fused")
def cuda_paro_mxfp4_fused(layer: Linear) -> Call:
    return paro.fused(layer, overlaps=False)


@kernel(formats=["paro_mxfp4"], targets=_ALL, activations=paro.TOKENS, mma=_DECODED_MMA, paro_role="single")
def cuda_paro_mxfp4_single(layer: Linear) -> Call:
    return paro.single(layer, overlaps=False)


@kernel(op="moe", formats=["int4"], targets=AMPERE_ON, mma=MMA)
def cuda_moe_int4(layer: MoeLayer) -> Call:
    return GroupedExperts(layer)


@kernel(op="moe", formats=["mxfp4"], targets=AMPERE_ON, mma=MMA)
def cuda_moe_mxfp4(layer: MoeLayer) -> Call:
    return GroupedExperts(layer)


@kernel(op="moe", formats=["nvfp4"], targets=AMPERE_ON, mma=MMA)
def cuda_moe_nvfp4(layer: MoeLayer) -> Call:
    return GroupedExperts(layer)
