"""NVIDIA ModelOpt's Hugging Face export. AMD Quark's MXFP4, FP8 and INT8 tensors are the same.

ModelOpt's int4 is weight uint8 [N/2, K]: signed, with an even row in the low nibble. AWQ and SmoothQuant leave a
pre_quant_scale [K], which multiplies x.
"""

import torch

from quantbench.checkpoints import containers
from quantbench.checkpoints.module import FLOATS, Module, Stored
from quantbench.checkpoints.quantization.per_module import ModuleQuantization
from quantbench.formats.elements import pack_nibbles, unpack_nibbles
from quantbench.formats.int4 import SYMMETRIC_ZERO, Int4Weight
from quantbench.formats.linear import Part
from quantbench.formats.schemes import Scheme, blocks_along


def describe(module: Module, declared: ModuleQuantization) -> Stored:
    stored = _weight(module, declared.scheme)
    return containers.smoothed(module, stored, ".pre_quant_scale") if module.has(".pre_quant_scale") else stored


def _weight(module: Module, scheme: Scheme) -> Stored:
    if scheme.base == "nvfp4":
        return containers.nvfp4(module, ".weight", ".weight_scale_2", ".input_scale", to_multiplier=lambda same: same)
    if scheme.base == "mxfp4":
        return containers.mxfp4(module)
    return _int4(module, scheme) if scheme.base == "int4" else containers.eight_bit(module, scheme)


def _int4(module: Module, declared: Scheme) -> Stored:
    pairs, k = module.expect(".weight", ["U8"], (None, None))
    if k % 2:
        raise module.unsupported(f"the odd K={k}")
    scheme = containers.int4_scheme(module, declared, k)
    shape = module.expect(".weight_scale", FLOATS, (2 * pairs, blocks_along(k, scheme.block[1])))

    def load() -> Part:
        codes = unpack_nibbles(module.load(".weight").T.contiguous()).T ^ SYMMETRIC_ZERO  # [N, K], signed + 8
        zeros = torch.full(shape, SYMMETRIC_ZERO, dtype=torch.uint8)
        scales = module.load_finite(".weight_scale")
        return Part(Int4Weight(scheme=scheme, codes=pack_nibbles(codes.contiguous()), scales=scales, zeros=zeros))

    return Stored(scheme, (2 * pairs, k), load)
