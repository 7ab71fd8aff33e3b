"""Our own CPU kernels, on the C++ core in core/."""

import torch

from quantbench.formats.linear import Linear
from quantbench.kernels.native.attention import PackedCache, attention_core
from quantbench.kernels.native.packed_layer import PackedLayer, encode_and_multiply
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.targets import CPU
from quantbench.operations.attention.cache import CACHE_FORMATS, PagedCache


@kernel(formats=["dense"], targets=[CPU], dtype=torch.bfloat16)
def native_bf16(layer: Linear) -> Call:
    multiply = encode_and_multiply(layer)
    return lambda x: multiply(x.float().contiguous()).bfloat16()


@kernel(formats=["int8"], targets=[CPU], dtype=torch.float32, activations="int8/token")
def native_int8(layer: Linear) -> Call:
    return encode_and_multiply(layer)


@kernel(formats=["fp8"], targets=[CPU], dtype=torch.float32)
def native_fp8(layer: Linear) -> Call:
    return encode_and_multiply(layer)


@kernel(formats=["int4"], targets=[CPU], dtype=torch.float32, activations="int8/group")
def native_int4(layer: Linear) -> Call:
    return encode_and_multiply(layer)


@kernel(formats=["mxfp4"], targets=[CPU], dtype=torch.float32, activations="int8/32")
def native_mxfp4(layer: Linear) -> Call:
    return encode_and_multiply(layer)


@kernel(formats=["nvfp4"], targets=[CPU], dtype=torch.float32, activations="int8/16")
def native_nvfp4(layer: Linear) -> Call:
    return encode_and_multiply(layer)


@kernel(formats=["paro_int4"], targets=[CPU], dtype=torch.float32, activations="int8/group", paro_role="paro_int4")
def native_paro_int4(layer: Linear) -> Call:
    return encode_and_multiply(layer)


@kernel(formats=["paro_mxfp4"], targets=[CPU], dtype=torch.float32, activations="int8/32", paro_role="two-pass")
def native_paro_mxfp4_two_pass(layer: Linear) -> Call:
    packed = PackedLayer(layer)
    return lambda x: packed.multiply_part_by_part(packed.encode_rotated(packed.rotate(x)))


@kernel(formats=["paro_mxfp4"], targets=[CPU], dtype=torch.float32, activations="int8/32", paro_role="fused")
def native_paro_mxfp4_fused(layer: Linear) -> Call:
    packed = PackedLayer(layer)
    return lambda x: packed.multiply_part_by_part(packed.encode(x))


@kernel(formats=["paro_mxfp4"], targets=[CPU], dtype=torch.float32, activations="int8/32", paro_role="single")
def native_paro_mxfp4_single(layer: Linear) -> Call:
    return encode_and_multiply(layer)


@kernel(op="attention", formats=CACHE_FORMATS, targets=[CPU])
def native_attention(cache: PagedCache) -> Call:
    return PackedCache(cache, attention_core()).attend
