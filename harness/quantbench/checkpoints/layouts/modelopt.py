"""NVIDIA ModelOpt's Hugging Face export, with one algorithm for the model or one for each module.

Its int4 is weight uint8 [N/2, K]: signed, with an even row in the low nibble. AWQ and SmoothQuant leave a
pre_quant_scale [K], which multiplies x.
"""

from collections.abc import Mapping
from typing import Any

import torch

from quantbench.checkpoints import containers
from quantbench.checkpoints.module import FLOATS, Module, Stored
from quantbench.formats.elements import pack_nibbles, unpack_nibbles
from quantbench.formats.int4 import SYMMETRIC_ZERO, Int4Weight
from quantbench.formats.linear import Part
from quantbench.formats.schemes import FP8, GRANULARITIES, INT8, blocks_along

_EIGHT_BIT = {
    "FP8": (FP8, GRANULARITIES["tensor"]),
    "FP8_PER_CHANNEL_PER_TOKEN": (FP8, GRANULARITIES["channel"]),
    "FP8_PB_WO": (FP8, GRANULARITIES["block"]),
    "MXFP8": (FP8, (1, 32)),
    "W8A16": (INT8, GRANULARITIES["channel"]),
    "W8A8_SQ_PER_CHANNEL": (INT8, GRANULARITIES["channel"]),
}


def _own_settings(module: Module) -> Mapping[str, Any]:
    if str(module.settings["quant_algo"]).upper() != "MIXED_PRECISION":
        return module.settings
    # Experts may be listed by the module that holds them.
    name, listed = module.name, module.settings["quantized_layers"]
    while name and name not in listed:
        name = name.rpartition(".")[0]
    if not name:
        raise module.contradiction("is quantized but not among the quantized_layers")
    return listed[name]


def describe(module: Module) -> Stored:
    stored = _weight(module, _own_settings(module))
    return containers.smoothed(module, stored, ".pre_quant_scale") if module.has(".pre_quant_scale") else stored


def _weight(module: Module, settings: Mapping[str, Any]) -> Stored:
    algorithm = str(settings["quant_algo"]).upper()
    if algorithm in ("NVFP4", "W4A16_NVFP4", "NVFP4_AWQ"):
        return containers.nvfp4(module, ".weight", ".weight_scale_2", ".input_scale", to_multiplier=lambda same: same)
    if algorithm in ("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"):
        return containers.mxfp4(module)
    if algorithm in _EIGHT_BIT:
        return containers.eight_bit(module, *_EIGHT_BIT[algorithm])
    if algorithm == "W4A16_AWQ" and not settings.get("has_zero_point"):
        return _int4(module, settings.get("group_size", 128))
    raise module.unsupported(f"quant_algo {algorithm}{' with zero points' if settings.get('has_zero_point') else ''}")


def _int4(module: Module, group_size: object) -> Stored:
    pairs, k = module.expect(".weight", ["U8"], (None, None))
    if k % 2:
        raise module.unsupported(f"the odd K={k}")
    scheme = containers.int4_scheme(module, group_size, k, symmetric=True, act_order=False)
    shape = module.expect(".weight_scale", FLOATS, (2 * pairs, blocks_along(k, scheme.block[1])))

    def load() -> Part:
        codes = unpack_nibbles(module.load(".weight").T.contiguous()).T ^ SYMMETRIC_ZERO  # [N, K], signed + 8
        zeros = torch.full(shape, SYMMETRIC_ZERO, dtype=torch.uint8)
        scales = module.load_finite(".weight_scale")
        return Part(Int4Weight(scheme=scheme, codes=pack_nibbles(codes.contiguous()), scales=scales, zeros=zeros))

    return Stored(scheme, (2 * pairs, k), load)
