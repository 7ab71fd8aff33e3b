"""The CUDA kernels again, each fetching its weights while the call before it ends. See docs/method.md."""

from quantbench.formats.linear import Linear
from quantbench.kernels.cuda_kernels import from_hopper, paro, paro_mxfp4
from quantbench.kernels.cuda_kernels.product import Product
from quantbench.kernels.registry import Call, paro_role


@from_hopper(formats=["int4"])
def cuda_int4_overlapped(layer: Linear) -> Call:
    return Product(layer, overlaps=True)


@from_hopper(formats=["mxfp4"])
def cuda_mxfp4_overlapped(layer: Linear) -> Call:
    return Product(layer, overlaps=True)


@from_hopper(formats=["nvfp4"])
def cuda_nvfp4_overlapped(layer: Linear) -> Call:
    return Product(layer, overlaps=True)


@paro_role("paro_int4")
@from_hopper(formats=["paro_int4"])
def cuda_paro_int4_overlapped(layer: Linear) -> Call:
    return paro.int4(layer, overlaps=True)


@paro_role("two-pass")
@paro_mxfp4
def cuda_paro_mxfp4_two_pass_overlapped(layer: Linear) -> Call:
    return paro.two_pass(layer, overlaps=True)


@paro_role("fused")
@paro_mxfp4
def cuda_paro_mxfp4_fused_overlapped(layer: Linear) -> Call:
    return paro.fused(layer, overlaps=True)


@paro_role("single")
@paro_mxfp4
def cuda_paro_mxfp4_single_overlapped(layer: Linear) -> Call:
    return paro.single(layer, overlaps=True)
