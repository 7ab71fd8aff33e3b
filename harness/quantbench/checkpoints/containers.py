"""Ways of storing a format that several writers share, under tensor names of their own."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from quantbench.checkpoints.module import FLOATS, Module, Stored
from quantbench.formats.elements import unpack_nibbles
from quantbench.formats.fp8 import Fp8Weight
from quantbench.formats.int8 import Int8Weight
from quantbench.formats.linear import Part
from quantbench.formats.mxfp4 import Mxfp4Weight
from quantbench.formats.nvfp4 import Nvfp4Weight
from quantbench.formats.schemes import FP8, INT4, MXFP4, NVFP4, WHOLE, Scheme, blocks_along

_SCALAR = ((), (1,))


def word_nibbles(words: Tensor) -> Tensor:
    """int32 [R, C] -> uint8 [R, 8C], least significant nibble first"""
    return unpack_nibbles(words.contiguous().view(torch.uint8))


def int4_scheme(module: Module, group_size: object, in_features: int, symmetric: bool, act_order: bool) -> Scheme:
    scales = module.info(".weight_scale" if module.has(".weight_scale") else ".scales")
    group = WHOLE if group_size == -1 else module.whole_number("group_size", group_size)
    if group % 2:
        raise module.unsupported(f"the odd group size {group}")
    scattered = act_order and WHOLE < group < in_features
    scale_bits = 32 if scales.dtype == "F32" else 16
    return replace(INT4, block=(1, group), scale_bits=scale_bits, zero_bits=0 if symmetric else 4, act_order=scattered)


def load_group_index(module: Module, suffix: str, scheme: Scheme, in_features: int) -> Tensor | None:
    if not scheme.act_order and not module.has(suffix):
        return None
    module.expect(suffix, ["I32"], (in_features,))
    index = module.load(suffix)
    in_order = torch.arange(in_features) // (scheme.block[1] or in_features)
    if not scheme.act_order:
        if not (index == in_order).all():
            raise module.contradiction(f"has an act-order {suffix.lstrip('.')}")
        return None
    if index.min() < 0 or index.max() > in_order[-1]:
        raise module.contradiction(f"has {suffix.lstrip('.')} entries beyond its {int(in_order[-1]) + 1} groups")
    return index


def block_of(module: Module, field: str, value: object) -> tuple[int, int]:
    if not isinstance(value, list) or len(value) != 2:
        raise module.error(f"has {field} {value!r} in its quantization config: set it to [rows, columns]")
    return module.whole_number(field, value[0]), module.whole_number(field, value[1])


def _load_scalar(module: Module, suffix: str) -> Tensor:
    module.expect(suffix, FLOATS, *_SCALAR)
    value = module.load_finite(suffix).reshape(())
    if value <= 0:
        raise module.error(f"has {suffix.lstrip('.')} {float(value)}, not a positive scale: export it again")
    return value


def _has_e4m3_nan(codes: Tensor) -> bool:
    return bool((codes.view(torch.uint8) & 0x7F).max() == 0x7F)


def eight_bit(module: Module, scheme: Scheme, block: tuple[int, int], scale: str = ".weight_scale") -> Stored:
    is_fp8 = scheme == FP8
    n, k = module.expect(".weight", ["F8_E4M3" if is_fp8 else "I8"], (None, None))
    scheme = replace(scheme, block=block)
    rows, columns = blocks_along(n, block[0]), blocks_along(k, block[1])
    flat = [shape for shape, fits in (((rows,), columns == 1), ((), rows == columns == 1)) if fits]
    module.expect(scale, FLOATS, (rows, columns), (rows, 1, columns, 1), *flat)

    def load() -> Part:
        codes, scales = module.load(".weight"), module.load_finite(scale).reshape(rows, columns)
        module.require_finite(".weight", not (is_fp8 and _has_e4m3_nan(codes)))
        input_scale = _load_scalar(module, ".input_scale") if module.has(".input_scale") else None
        weight_class = Fp8Weight if is_fp8 else Int8Weight
        return Part(weight_class(scheme=scheme, codes=codes, scales=scales, input_scale=input_scale))

    return Stored(scheme, (n, k), load)


def _fp4_shape(module: Module, codes: str, scale_dtype: str, scheme: Scheme) -> tuple[int, int]:
    n, packed = module.expect(codes, ["U8"], (None, None))
    if 2 * packed % scheme.block[1]:
        raise module.contradiction(f"has K={2 * packed}, no multiple of {scheme.block[1]}")
    module.expect(".weight_scale", [scale_dtype], (n, 2 * packed // scheme.block[1]))
    return n, 2 * packed


def mxfp4_part(module: Module, codes: Tensor, scales: Tensor) -> Part:
    module.require_finite("its scales", bool(scales.max() < 255))
    return Part(Mxfp4Weight(scheme=MXFP4, codes=codes, scales=scales))


def mxfp4(module: Module, codes: str = ".weight") -> Stored:
    shape = _fp4_shape(module, codes, "U8", MXFP4)
    return Stored(MXFP4, shape, lambda: mxfp4_part(module, module.load(codes), module.load(".weight_scale")))


def nvfp4(
    module: Module, codes: str, global_scale: str, input_scale: str, to_multiplier: Callable[[Tensor], Tensor]
) -> Stored:
    shape = _fp4_shape(module, codes, "F8_E4M3", NVFP4)
    module.expect(global_scale, FLOATS, *_SCALAR)

    def load() -> Part:
        scales = module.load(".weight_scale")
        module.require_finite(".weight_scale", not _has_e4m3_nan(scales))
        weight = Nvfp4Weight(
            scheme=NVFP4,
            codes=module.load(codes),
            scales=scales,
            global_scale=to_multiplier(_load_scalar(module, global_scale)),
            input_scale=to_multiplier(_load_scalar(module, input_scale)) if module.has(input_scale) else None,
        )
        return Part(weight)

    return Stored(NVFP4, shape, load)
