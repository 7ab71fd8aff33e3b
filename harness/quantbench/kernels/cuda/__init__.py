"""Our CUDA C++ kernels: 4-bit weights, decoded in registers for bfloat16 tensor cores."""

from quantbench.formats.linear import Linear
from quantbench.kernels.cuda import paro
from quantbench.kernels.cuda.experts import GroupedExperts
from quantbench.kernels.cuda.product import MMA, LinearProduct
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.targets import AMPERE_ON, HOPPER_ON
from quantbench.operations.moe.layer import MoeLayer


@kernel(formats=["int4"], targets=AMPERE_ON, mma=MMA)
def cuda_int4(layer: Linear) -> Call:
    return LinearProduct(layer, overlaps=False)


@kernel(formats=["mxfp4"], targets=AMPERE_ON, mma=MMA)
def cuda_mxfp4(layer: Linear) -> Call:
    return LinearProduct(layer, overlaps=False)


@kernel(formats=["nvfp4"], targets=AMPERE_ON, mma=MMA)
def cuda_nvfp4(layer: Linear) -> Call:
    return LinearProduct(layer, overlaps=False)


@kernel(formats=["paro_int4"], targets=AMPERE_ON, mma=MMA, paro_role="paro_int4")
def cuda_paro_int4(layer: Linear) -> Call:
    return paro.int4(layer, overlaps=False)


@kernel(formats=["paro_mxfp4"], targets=HOPPER_ON, activations=paro.TOKENS, mma=MMA, paro_role="two-pass")
def cuda_paro_mxfp4_two_pass(layer: Linear) -> Call:
    return paro.two_pass(layer, overlaps=False)


@kernel(formats=["paro_mxfp4"], targets=HOPPER_ON, activations=paro.TOKENS, mma=MMA, paro_role="fused")
def cuda_paro_mxfp4_fused(layer: Linear) -> Call:
    return paro.fused(layer, overlaps=False)


@kernel(formats=["paro_mxfp4"], targets=HOPPER_ON, activations=paro.TOKENS, mma=MMA, paro_role="single")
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
