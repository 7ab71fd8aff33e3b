"""The CUDA kernels again, each fetching its weights while the call before it ends. See docs/how-it-works/timing.md."""

from functools import partial

from quantbench.formats.linear import Linear
from quantbench.kernels.cuda import from_hopper, paro
from quantbench.kernels.cuda.product import LinearProduct
from quantbench.kernels.registry import Call, paro_role

_overlapped = partial(from_hopper, overlaps=True)
_paro_mxfp4 = _overlapped(formats=["paro_mxfp4"], activations="bf16:e4m3/token")


@_overlapped(formats=["int4"])
def cuda_int4_overlapped(layer: Linear) -> Call:
    return LinearProduct(layer, overlaps=True)


@_overlapped(formats=["mxfp4"])
def cuda_mxfp4_overlapped(layer: Linear) -> Call:
    return LinearProduct(layer, overlaps=True)


@_overlapped(formats=["nvfp4"])
def cuda_nvfp4_overlapped(layer: Linear) -> Call:
    return LinearProduct(layer, overlaps=True)


@paro_role("paro_int4")
@_overlapped(formats=["paro_int4"])
def cuda_paro_int4_overlapped(layer: Linear) -> Call:
    return paro.int4(layer, overlaps=True)


@paro_role("two-pass")
@_paro_mxfp4
def cuda_paro_mxfp4_two_pass_overlapped(layer: Linear) -> Call:
    return paro.two_pass(layer, overlaps=True)


@paro_role("fused")
@_paro_mxfp4
def cuda_paro_mxfp4_fused_overlapped(layer: Linear) -> Call:
    return paro.fused(layer, overlaps=True)


@paro_role("single")
@_paro_mxfp4
def cuda_paro_mxfp4_single_overlapped(layer: Linear) -> Call:
    return paro.single(layer, overlaps=True)
