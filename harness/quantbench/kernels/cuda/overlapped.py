"""The CUDA kernels again, each fetching its weights while the call before it ends. See docs/how-it-works/timing.md."""

from quantbench.formats.linear import Linear
from quantbench.kernels.cuda import paro
from quantbench.kernels.cuda.product import MMA, LinearProduct
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.targets import HOPPER_ON


@kernel(formats=["int4"], targets=HOPPER_ON, mma=MMA, overlaps=True)
def cuda_int4_overlapped(layer: Linear) -> Call:
    return LinearProduct(layer, overlaps=True)


@kernel(formats=["mxfp4"], targets=HOPPER_ON, mma=MMA, overlaps=True)
def cuda_mxfp4_overlapped(layer: Linear) -> Call:
    return LinearProduct(layer, overlaps=True)


@kernel(formats=["nvfp4"], targets=HOPPER_ON, mma=MMA, overlaps=True)
def cuda_nvfp4_overlapped(layer: Linear) -> Call:
    return LinearProduct(layer, overlaps=True)


@kernel(formats=["paro_int4"], targets=HOPPER_ON, mma=MMA, overlaps=True, paro_role="paro_int4")
def cuda_paro_int4_overlapped(layer: Linear) -> Call:
    return paro.int4(layer, overlaps=True)


@kernel(
    formats=["paro_mxfp4"], targets=HOPPER_ON, activations=paro.TOKENS, mma=MMA, overlaps=True, paro_role="two-pass"
)
def cuda_paro_mxfp4_two_pass_overlapped(layer: Linear) -> Call:
    return paro.two_pass(layer, overlaps=True)


@kernel(formats=["paro_mxfp4"], targets=HOPPER_ON, activations=paro.TOKENS, mma=MMA, overlaps=True, paro_role="fused")
def cuda_paro_mxfp4_fused_overlapped(layer: Linear) -> Call:
    return paro.fused(layer, overlaps=True)


@kernel(formats=["paro_mxfp4"], targets=HOPPER_ON, activations=paro.TOKENS, mma=MMA, overlaps=True, paro_role="single")
def cuda_paro_mxfp4_single_overlapped(layer: Linear) -> Call:
    return paro.single(layer, overlaps=True)
