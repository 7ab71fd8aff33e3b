"""GemLite's int4 kernels from its own package, with its default packing. Give this file to --kernel-file."""

import torch
from gemlite import helper

import quantbench
from quantbench.formats.elements import unpack_nibbles


@quantbench.kernel(
    formats=["int4"], targets=["sm120"], dtype=torch.float16, accumulate="float16", zero_points="premultiplied"
)
def gemlite_int4(layer):
    n = layer.out_features
    if layer.in_features % 256 or (n % 512 and n & (n - 1)):
        raise quantbench.Unsupported("needs whole tiles: it loads the scales of a ragged one without a mask")
    weights = [part.weight for part in layer.parts]
    codes = torch.cat([unpack_nibbles(weight.codes) for weight in weights])
    scales, zeros = (torch.cat([getattr(weight, name) for weight in weights]).half() for name in ("scales", "zeros"))
    return helper.A16W4_HQQ_INT(device=codes.device, dtype=torch.float16).from_weights(codes, scales, zeros)
