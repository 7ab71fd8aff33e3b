"""compressed-tensors, as llm-compressor writes it.

int4: weight_packed int32 [N, K/8], packed along K; weight_zero_point int32 [N/8, groups], packed along N.
Both hold the signed value plus 8, which is our unsigned code. Packed int8 is [N, K/4], plus 128.
"""

from dataclasses import replace

import torch

from quantbench.checkpoints import containers
from quantbench.checkpoints.module import FLOATS, Module, Stored
from quantbench.checkpoints.quantization.per_module import ModuleQuantization
from quantbench.formats.linear import Part
from quantbench.formats.schemes import Scheme, blocks_along


def describe(module: Module, declared: ModuleQuantization) -> Stored:
    scheme, is_scattered = declared.scheme, module.has(".weight_g_idx")
    if scheme.base == "int4":
        return _int4(module, replace(scheme, act_order=is_scattered))
    if scheme.base == "mxfp4":
        return containers.mxfp4(module, ".weight_packed")
    if scheme.base == "nvfp4":
        # These global scales divide, where ModelOpt's multiply.
        scales = ".weight_global_scale", ".input_global_scale"
        return containers.nvfp4(module, ".weight_packed", *scales, to_multiplier=torch.reciprocal)
    if is_scattered:
        raise module.unsupported(f"act-order {scheme.base}")
    is_packed = scheme.base == "int8" and module.has(".weight_packed")
    return containers.eight_bit(module, scheme, codes=".weight_packed" if is_packed else ".weight")


def _int4(module: Module, declared: Scheme) -> Stored:
    n, words = module.expect(".weight_packed", ["I32"], (None, None))
    k, symmetric = 8 * words, not declared.zero_bits
    scheme, groups = containers.int4_scheme(module, declared, k)
    module.expect(".weight_scale", FLOATS, (n, groups))
    if not symmetric:
        module.expect(".weight_zero_point", ["I32"], (blocks_along(n, 8), groups))

    def load() -> Part:
        containers.require_unpadded(module, n, k)
        zeros = None
        if not symmetric:
            zeros = containers.word_nibbles(module.load(".weight_zero_point").T)[:, :n].T.contiguous()
        elif module.has(".weight_zero_point") and module.info(".weight_zero_point").dtype == "I32":
            raise module.contradiction("has packed zero points under symmetric=true")
        codes, scales = module.load(".weight_packed").view(torch.uint8), module.load_finite(".weight_scale")
        group_index = containers.load_group_index(module, ".weight_g_idx", scheme, k)
        return containers.int4_part(scheme, codes, scales, zeros, group_index)

    return Stored(scheme, (n, k), load)
