"""NVIDIA ModelOpt's Hugging Face export. AMD Quark's MXFP4, FP8 and INT8 tensors are the same.

ModelOpt's int4 is weight uint8 [N/2, K]: signed, with an even row in the low nibble. AWQ and SmoothQuant leave a
pre_quant_scale [K], which multiplies x.
"""

from quantbench.checkpoints import containers
from quantbench.checkpoints.module import FLOATS, Module, Stored
from quantbench.checkpoints.quantization.per_module import ModuleQuantization
from quantbench.formats.elements import pack_nibbles, unpack_nibbles
from quantbench.formats.int4 import SYMMETRIC_ZERO
from quantbench.formats.linear import Part
from quantbench.formats.schemes import Scheme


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
    scheme, groups = containers.int4_scheme(module, declared, k)
    module.expect(".weight_scale", FLOATS, (2 * pairs, groups))

    def load() -> Part:
        codes = unpack_nibbles(module.load(".weight").T.contiguous()).T ^ SYMMETRIC_ZERO  # [N, K], signed + 8
        return containers.int4_part(scheme, pack_nibbles(codes.contiguous()), module.load_finite(".weight_scale"))

    return Stored(scheme, (2 * pairs, k), load)
