"""Ways of storing a format that several writers share, under tensor names of their own."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from quantbench.checkpoints.module import FLOATS, Module, Stored
from quantbench.formats.elements import decode_e8m0, unpack_nibbles
from quantbench.formats.fp8 import Fp8Weight
from quantbench.formats.int4 import SYMMETRIC_ZERO, Int4Weight
from quantbench.formats.int8 import Int8Weight
from quantbench.formats.linear import Part
from quantbench.formats.mxfp4 import Mxfp4Weight
from quantbench.formats.nvfp4 import Nvfp4Weight
from quantbench.formats.rotation import Rotation
from quantbench.formats.schemes import MXFP4, NVFP4, WHOLE, Scheme, blocks_along

EXPONENTS = ("U8", "F8_E8M0")  # the dtypes of a scale that is a power of two
_SCALAR = ((), (1,))


def word_nibbles(words: Tensor) -> Tensor:
    """int32 [R, C] -> uint8 [R, 8C], and likewise for other words; least significant nibble first"""
    return unpack_nibbles(words.contiguous().view(torch.uint8))


def int4_scheme(module: Module, declared: Scheme, in_features: int) -> tuple[Scheme, int]:
    """With the number of groups in a row."""
    if in_features % 2:
        raise module.unsupported(f"the odd K={in_features}")
    scales, group = module.info(".weight_scale" if module.has(".weight_scale") else ".scales"), declared.block[1]
    if group % 2:
        raise module.unsupported(f"the odd group size {group}")
    scattered = declared.act_order and WHOLE < group < in_features
    scheme = replace(declared, scale_bits=32 if scales.dtype == "F32" else 16, act_order=scattered)
    return scheme, blocks_along(in_features, group)


def int4_part(
    scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None = None, group_index: Tensor | None = None
) -> Part:
    """The tensors are shaped as in Int4Weight. Symmetric weights need no `zeros`."""
    if zeros is None:
        zeros = torch.full(scales.shape, SYMMETRIC_ZERO, dtype=torch.uint8)
    return Part(Int4Weight(scheme=scheme, codes=codes, scales=scales, zeros=zeros, group_index=group_index))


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


def load_scalar(module: Module, suffix: str) -> Tensor:
    module.expect(suffix, FLOATS, *_SCALAR)
    value = module.load_finite(suffix).reshape(())
    if value <= 0:
        raise module.error(f"has {suffix.lstrip('.')} {float(value)}, not a positive scale: export it again")
    return value


def has_e4m3_nan(codes: Tensor) -> bool:
    return bool((codes.view(torch.uint8) & 0x7F).max() == 0x7F)


def require_unpadded(module: Module, n: int, k: int) -> None:
    if module.has(".weight_shape") and (shape := module.load(".weight_shape").tolist()) != [n, k]:
        raise module.unsupported(f"a weight_shape of {shape} for packed weights of [{n}, {k}]")


def _load_scales(module: Module, suffix: str, divides: bool) -> Tensor:
    """float32, to multiply by"""
    if module.info(suffix).dtype in EXPONENTS:
        exponents = module.load(suffix)
        module.require_finite(suffix, bool(exponents.max() < 255))
        scales = decode_e8m0(exponents)
    else:
        scales = module.load_finite(suffix)
    if divides and not (scales := scales.reciprocal()).isfinite().all():
        raise module.error(f"has a zero in {suffix.lstrip('.')}, which divides: export it again")
    return scales


def eight_bit(
    module: Module,
    scheme: Scheme,
    scale: str = ".weight_scale",
    codes: str = ".weight",
    divides: bool = False,
) -> Stored:
    block, is_fp8, is_packed = scheme.block, scheme.base == "fp8", codes == ".weight_packed"
    if (dtype := module.info(codes).dtype).startswith("F8_") and dtype != "F8_E4M3":
        raise module.unsupported(f"FP8 weights in {dtype.removeprefix('F8_')}")
    n, entries = module.expect(codes, ["F8_E4M3" if is_fp8 else "I32" if is_packed else "I8"], (None, None))
    k = 4 * entries if is_packed else entries
    rows, columns = blocks_along(n, block[0]), blocks_along(k, block[1])
    flat = [shape for shape, fits in (((rows,), columns == 1), ((), rows == columns == 1)) if fits]
    module.expect(scale, (*FLOATS, *EXPONENTS), (rows, columns), (rows, 1, columns, 1), *flat)
    scheme = replace(scheme, scale_bits=8 if module.info(scale).dtype in EXPONENTS else 32)

    def load() -> Part:
        values, scales = module.load(codes), _load_scales(module, scale, divides).reshape(rows, columns)
        if is_packed:
            require_unpadded(module, n, k)
            values = (values.view(torch.uint8) ^ 0x80).view(torch.int8)
        module.require_finite(codes, not (is_fp8 and has_e4m3_nan(values)))
        if module.has(".weight_zero_point") and module.load(".weight_zero_point").float().any():
            raise module.unsupported(f"asymmetric {scheme.base}")
        weight_class = Fp8Weight if is_fp8 else Int8Weight
        return Part(weight_class(scheme=scheme, codes=values, scales=scales, input_scale=_load_input_scale(module)))

    return Stored(scheme, (n, k), load)


def _load_input_scale(module: Module) -> Tensor | None:
    suffix = next(filter(module.has, (".input_scale", ".activation_scale", ".qscale_act")), None)
    return load_scalar(module, suffix) if suffix else None


def with_activations(module: Module, stored: Stored, activations: str | None) -> Stored:
    """With the quantization of x that the config declares, and the scale that a static one needs."""

    def load() -> Part:
        part = replace(stored.load(), activations=activations)
        if "/static" not in (activations or "") or part.weight.input_scale is not None:
            return part
        return replace(part, weight=replace(part.weight, input_scale=_load_input_scale(module)))

    return replace(stored, load=load, activations=activations)


def smoothed(module: Module, stored: Stored, suffix: str) -> Stored:
    """With a factor for each channel of x, as SmoothQuant and AWQ leave where they cannot fold it into a norm."""
    module.expect(suffix, FLOATS, (stored.shape[1],))
    warning = (
        f"{module.origin}: x is multiplied by {suffix.lstrip('.')} before a layer, which no kernel's time includes"
    )

    def load() -> Part:
        return replace(stored.load(), rotation=Rotation.of_scales(module.load_finite(suffix)))

    return replace(stored, load=load, untimed=warning)


def _fp4_shape(module: Module, codes: str, scale: str, scale_dtypes: Sequence[str], scheme: Scheme) -> tuple[int, int]:
    n, entries = module.expect(codes, ["U8", "I8", "F4"], (None, None))
    k = entries if module.info(codes).dtype == "F4" else 2 * entries
    if k % scheme.block[1]:
        raise module.contradiction(f"has K={k}, no multiple of {scheme.block[1]}")
    module.expect(scale, scale_dtypes, (n, k // scheme.block[1]))
    return n, k


def mxfp4_part(module: Module, codes: Tensor, scales: Tensor) -> Part:
    module.require_finite("its scales", bool(scales.max() < 255))
    return Part(Mxfp4Weight(scheme=MXFP4, codes=codes.view(torch.uint8), scales=scales))


def mxfp4(module: Module, codes: str = ".weight", scale: str = ".weight_scale") -> Stored:
    shape = _fp4_shape(module, codes, scale, EXPONENTS, MXFP4)
    return Stored(MXFP4, shape, lambda: mxfp4_part(module, module.load(codes), module.load(scale)))


def nvfp4(
    module: Module, codes: str, global_scale: str, input_scale: str, to_multiplier: Callable[[Tensor], Tensor]
) -> Stored:
    shape = _fp4_shape(module, codes, ".weight_scale", ["F8_E4M3"], NVFP4)
    module.expect(global_scale, FLOATS, *_SCALAR)

    def load() -> Part:
        scales = module.load(".weight_scale")
        module.require_finite(".weight_scale", not has_e4m3_nan(scales))
        weight = Nvfp4Weight(
            scheme=NVFP4,
            codes=module.load(codes).view(torch.uint8),
            scales=scales,
            global_scale=to_multiplier(load_scalar(module, global_scale)),
            input_scale=to_multiplier(load_scalar(module, input_scale)) if module.has(input_scale) else None,
        )
        return Part(weight)

    return Stored(NVFP4, shape, load)
