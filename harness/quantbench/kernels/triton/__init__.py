"""Our own GPU kernels. Triton is imported when the first of them is prepared, not when they are listed."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from quantbench.errors import Unsupported
from quantbench.formats.linear import Linear
from quantbench.kernels.merging import nvfp4_input_scales
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.targets import GPU_TARGETS
from quantbench.operations.attention.cache import CACHE_FORMATS, PagedCache

# What each kernel must compile to: a piece of its tensor-core instruction, by target.
_BF16_MMA = {
    **dict.fromkeys(["sm80", "sm89", "sm120"], "mma.sync.aligned.m16n8k16.row.col.f32.bf16"),
    "sm90": "wgmma",
    "sm100": "tcgen05.mma",
    "gfx1201": "v_wmma_f32_16x16x16_bf16",
}
# A group of heads is too few rows for the newer instructions.
_ATTENTION_MMA = _BF16_MMA | dict.fromkeys(["sm90", "sm100"], _BF16_MMA["sm80"])
_FP8_MMA = {"sm89": "e4m3", "sm90": "wgmma", "sm100": "kind::f8f6f4", "sm120": "e4m3", "gfx1201": "fp8_fp8"}
_INT8_MMA = {
    **dict.fromkeys(["sm80", "sm89", "sm90"], "s8.s8"),
    "sm100": "s8.s8|kind::i8",  # the second from Triton 3.8 on
    "sm120": "s8.s8",
    "gfx1201": "iu8",
}


def token_steps() -> Any:
    """The quantizers of x, which the vendor kernels use too."""
    return triton_module("tokens")


def triton_module(name: str) -> Any:
    if not find_spec("triton"):
        raise Unsupported("Triton is not installed: it is built for Linux only")
    return import_module(f"{__name__}.{name}")


def _prepare(layer: Linear, target: str, path: str = "decoded") -> tuple[Any, Any]:
    return token_steps(), triton_module("tiles").TiledLayer(layer, target, path)


def _weight_only(layer: Linear, target: str) -> Call:
    steps, tiled = _prepare(layer, target)
    return lambda x: tiled.multiply(steps.Tokens(x[None]))


@kernel(formats=["fp8"], targets=list(_FP8_MMA), activations="e4m3/token", mma=_FP8_MMA)
def triton_fp8(layer: Linear, target: str) -> Call:
    steps, tiled = _prepare(layer, target, "8-bit")
    return lambda x: tiled.multiply(steps.quantize_per_token(x[None], "fp8"))


@kernel(formats=["fp8"], targets=list(_FP8_MMA), activations="e4m3/128", mma=_FP8_MMA)
def triton_fp8_block(layer: Linear, target: str) -> Call:
    steps, tiled = _prepare(layer, target, "8-bit")
    return lambda x: tiled.multiply(steps.quantize_per_block(x, "fp8"))


@kernel(formats=["fp8"], targets=["sm70", "sm80"], mma={"sm80": _BF16_MMA["sm80"]})
def triton_fp8_weight_only(layer: Linear, target: str) -> Call:
    return _weight_only(layer, target)


@kernel(formats=["int8"], targets=list(_INT8_MMA), activations="int8/token", mma=_INT8_MMA)
def triton_int8(layer: Linear, target: str) -> Call:
    steps, tiled = _prepare(layer, target, "8-bit")
    return lambda x: tiled.multiply(steps.quantize_per_token(x[None], "int8"))


@kernel(formats=["int8"], targets=["sm70"])
def triton_int8_weight_only(layer: Linear, target: str) -> Call:
    return _weight_only(layer, target)


@kernel(formats=["int4"], targets=GPU_TARGETS, mma=_BF16_MMA)
def triton_int4(layer: Linear, target: str) -> Call:
    return _weight_only(layer, target)


@kernel(formats=["mxfp4"], targets=GPU_TARGETS, mma=_BF16_MMA)
def triton_mxfp4(layer: Linear, target: str) -> Call:
    return _weight_only(layer, target)


@kernel(formats=["mxfp4"], targets=["sm120"], activations="mxfp4", mma="kind::mxf4nvf4")
def triton_mxfp4_w4a4(layer: Linear, target: str) -> Call:
    steps, tiled = _prepare(layer, target, "block-scaled")
    return lambda x: tiled.multiply(steps.quantize_per_block(x, "mxfp4"))


@kernel(formats=["nvfp4"], targets=GPU_TARGETS, mma=_BF16_MMA)
def triton_nvfp4(layer: Linear, target: str) -> Call:
    return _weight_only(layer, target)


@kernel(formats=["nvfp4"], targets=["sm120"], activations="nvfp4", mma="kind::mxf4nvf4")
def triton_nvfp4_w4a4(layer: Linear, target: str) -> Call:
    steps, tiled = _prepare(layer, target, "block-scaled")
    input_scales = nvfp4_input_scales(layer)
    return lambda x: tiled.multiply(steps.quantize_per_block(x, "nvfp4", input_scales(x)))


@kernel(formats=["paro_int4"], targets=GPU_TARGETS, mma=_BF16_MMA, paro_role="paro_int4")
def triton_paro_int4(layer: Linear, target: str) -> Call:
    steps, tiled = _prepare(layer, target)
    rotations = triton_module("rotations").Rotations(layer)
    return lambda x: tiled.multiply(steps.Tokens(rotations.rotate(x)))


@kernel(formats=["paro_mxfp4"], targets=GPU_TARGETS, activations="bf16:e4m3/token", mma=_BF16_MMA, paro_role="two-pass")
def triton_paro_mxfp4_two_pass(layer: Linear, target: str) -> Call:
    steps, tiled = _prepare(layer, target)
    rotations = triton_module("rotations").Rotations(layer)

    def call(x: Tensor) -> Tensor:
        rotated = rotations.rotate(x, as_bf16_bits=True)
        return tiled.multiply_part_by_part(steps.quantize_per_token(rotated, "fp8"))

    return call


@kernel(formats=["paro_mxfp4"], targets=GPU_TARGETS, activations="bf16:e4m3/token", mma=_BF16_MMA, paro_role="fused")
def triton_paro_mxfp4_fused(layer: Linear, target: str) -> Call:
    _, tiled = _prepare(layer, target)
    rotations = triton_module("rotations").Rotations(layer)
    return lambda x: tiled.multiply_part_by_part(rotations.rotate_and_quantize(x))


@kernel(formats=["paro_mxfp4"], targets=GPU_TARGETS, activations="bf16:e4m3/token", mma=_BF16_MMA, paro_role="single")
def triton_paro_mxfp4_single(layer: Linear, target: str) -> Call:
    _, tiled = _prepare(layer, target)
    rotations = triton_module("rotations").Rotations(layer)
    return lambda x: tiled.multiply(rotations.rotate_and_quantize(x))


@kernel(op="attention", formats=CACHE_FORMATS, targets=GPU_TARGETS, mma=_ATTENTION_MMA)
def triton_attention(cache: PagedCache, target: str) -> Call:
    return triton_module("attention").SplitAttention(cache, target)
