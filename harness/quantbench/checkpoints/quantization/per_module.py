"""What a quantization config says of one module, in the same terms whoever wrote it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from quantbench.errors import InputError
from quantbench.formats.schemes import INT4, WHOLE, Scheme

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class ModuleQuantization:
    layout: str  # whose tensors it has: a module of layouts/
    scheme: Scheme  # the tensors settle the width of the scales
    activations: str | None = None  # how x is quantized, named as in formats/activations.py. None: it stays in float
    unread: str = ""  # why the suite cannot read it, though it can be sized
    sized_as: Scheme | None = None  # where the file holds more than the scheme needs
    is_block_stated: bool = True  # False: the shape of the scales says what shares one
    scales_divide: bool = False
    gptq_version: str = ""  # "gptq" or "gptq_v2"; empty where the config does not say
    zeros_borrow: bool = False  # see layouts/gptq.py

    def stored_bits(self, out_features: int, in_features: int) -> int:
        return (self.sized_as or self.scheme).stored_bits(out_features, in_features)


class SettingError(InputError):
    """Its message follows the name of a module."""


def unsupported(what: str) -> SettingError:
    return SettingError(f"uses {what}, which quantbench does not read: see docs/reference/formats.md for what it does")


def contradiction(what: str) -> SettingError:
    return SettingError(f"{what}, which contradicts the config: use the config that was saved with these weights")


def whole_number(field: str, value: Any) -> int:
    if type(value) is not int or value <= 0:
        raise SettingError(f"has {field} {value!r} in its quantization config: set it to a positive whole number")
    return value


def block_of(field: str, value: Any) -> tuple[int, int]:
    if not isinstance(value, list) or len(value) != 2:
        raise SettingError(f"has {field} {value!r} in its quantization config: set it to [rows, columns]")
    return whole_number(field, value[0]), whole_number(field, value[1])


def integers(bits: Any, group_size: Any, is_symmetric: bool) -> Scheme:
    """Packed, in groups along K. Only 4 bits can be read."""
    if whole_number("bits", bits) > 8:
        raise unsupported(f"{bits}-bit weights")
    group = WHOLE if group_size == -1 else whole_number("group_size", group_size)
    return replace(INT4, code_bits=bits, block=(1, group), zero_bits=0 if is_symmetric else bits)


def activations_name(element: str, span: str | int, is_static: bool = False, is_symmetric: bool = True) -> str:
    """`element` is such as "int8", "e4m3" or "e2m1". `span` shares a scale: "tensor", "token" or so many channels."""
    if element == "e2m1" and span in (16, 32):
        return "nvfp4" if span == 16 else "mxfp4"
    name = f"{element}/{'static' if is_static else span}"
    if name == "e4m3/32":  # MXFP8
        return f"{name}:ue8m0"
    return name if is_symmetric else f"{name}:asym"
