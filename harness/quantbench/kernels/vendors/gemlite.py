"""GemLite's Triton kernels, with its default packing and tuning. They add pieces of K with atomics, in x's type."""

from importlib import import_module
from typing import Any

import torch

from quantbench.errors import Unsupported
from quantbench.formats.elements import unpack_nibbles
from quantbench.formats.linear import Linear
from quantbench.kernels.merging import channel_scales, refuse_act_order, stacked
from quantbench.kernels.registry import Call, kernel
from quantbench.kernels.targets import ADA_ON, AMPERE_ON

_DTYPE = torch.float16  # in bfloat16 those atomics would lose three more bits


def _packer(name: str, layer: Linear) -> Any:
    n = layer.out_features
    if layer.in_features % 256 or (n % 512 and n & (n - 1)):
        raise Unsupported("needs whole tiles: it loads the scales of a ragged one without a mask")
    return getattr(import_module("gemlite.helper"), name)(device=stacked(layer, "scales").device, dtype=_DTYPE)


# Its kernel for one token cuts K into more pieces than "split" allows.
@kernel(formats=["int4"], targets=AMPERE_ON, dtype=_DTYPE, accumulate="float16", zero_points="premultiplied")
def gemlite_int4(layer: Linear) -> Call:
    refuse_act_order(layer)
    scales, zeros = (stacked(layer, name).to(_DTYPE) for name in ("scales", "zeros"))
    return _packer("A16W4_HQQ_INT", layer).from_weights(unpack_nibbles(stacked(layer, "codes")), scales, zeros)


@kernel(formats=["mxfp4"], targets=AMPERE_ON, dtype=_DTYPE, accumulate="split")
def gemlite_mxfp4(layer: Linear) -> Call:
    scales = stacked(layer, "scales").view(torch.float8_e8m0fnu)  # it would take bytes for their values
    return _packer("A16W4_MXFP", layer).from_packed_weights(stacked(layer, "codes"), scales)


def _eight_bit(name: str, layer: Linear) -> Call:
    return _packer(name, layer).from_weights(stacked(layer, "codes"), scales=channel_scales(layer)[:, None])


# It leaves each piece's sum in tl.dot's accumulator. In float16, "fp8_fast" allows for adding the pieces too.
@kernel(formats=["fp8"], targets=ADA_ON, dtype=_DTYPE, activations="e4m3/token", accumulate="fp8_fast")
def gemlite_fp8(layer: Linear) -> Call:
    return _eight_bit("A8W8_fp8_dynamic", layer)


@kernel(formats=["int8"], targets=AMPERE_ON, dtype=_DTYPE, activations="int8/token", accumulate="split")
def gemlite_int8(layer: Linear) -> Call:
    return _eight_bit("A8W8_int8_dynamic", layer)
