"""The types of PTX, and its literals."""

import ast
import operator
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

ALL_FINITE, ONE_NAN, IEEE = range(3)


class Unknown(Exception):
    """Something in the PTX that has no translation."""


@dataclass(frozen=True)
class Type:
    bits: int
    is_signed: bool = False
    exponent: int = 0
    mantissa: int = 0
    specials: int = IEEE
    padding: int = 0  # unused low bits
    count: int = 1  # of packed elements, each of `bits`

    @property
    def is_float(self) -> bool:
        return self.exponent > 0

    @property
    def whole(self) -> "Type":
        """The bits of all its elements."""
        return Type(self.bits * self.count)

    @cached_property
    def packed(self) -> bytes:
        return bytes([self.bits, self.is_signed, self.exponent, self.mantissa, self.specials, self.padding])

    def repeated(self, code: int) -> int:
        return sum(code << self.bits * element for element in range(self.count))

    @property
    def signs(self) -> int:
        return self.repeated(1 << self.bits - 1)

    @property
    def ones(self) -> int:
        """1.0 in each element."""
        return self.repeated((1 << self.exponent - 1) - 1 << self.mantissa)


_FLOATS = {
    "f64": (64, True, 11, 52, IEEE, 0),
    "f32": (32, True, 8, 23, IEEE, 0),
    "tf32": (32, True, 8, 10, IEEE, 13),
    "f16": (16, True, 5, 10, IEEE, 0),
    "bf16": (16, True, 8, 7, IEEE, 0),
    "e5m2": (8, True, 5, 2, IEEE, 0),
    "e4m3": (8, True, 4, 3, ONE_NAN, 0),
    "e3m2": (8, True, 3, 2, ALL_FINITE, 0),
    "e2m3": (8, True, 2, 3, ALL_FINITE, 0),
    "e2m1": (4, True, 2, 1, ALL_FINITE, 0),
    "ue8m0": (8, False, 8, 0, ONE_NAN, 0),
    "ue4m3": (8, False, 4, 3, ONE_NAN, 0),
}
TYPES = {
    "pred": Type(1),
    **{f"{kind}{bits}": Type(bits, kind == "s") for kind in "bus" for bits in (4, 8, 16, 32, 64)},
    **{name: Type(*fields) for name, fields in _FLOATS.items()},
    **{f"{name}x2": Type(*fields, count=2) for name, fields in _FLOATS.items()},
}
PRED, U16, U32, U64, S32, S64, F32 = map(TYPES.__getitem__, ["pred", "u16", "u32", "u64", "s32", "s64", "f32"])

BITS = ("b16", "b32", "b64")
SIGNED = ("s16", "s32", "s64")
INTEGERS = ("u16", "u32", "u64", *SIGNED)
HALVES = ("f16", "f16x2", "bf16", "bf16x2")
FLOATS = ("f32", "f64", *HALVES)
SCALARS = (*BITS, *INTEGERS, "f32", "f64")

_OPERATORS: dict[type, Callable[..., int]] = {
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
}


def integer(text: str) -> int:
    """A literal, or an expression of them as people write in inline assembly."""
    text = text.strip()
    if re.fullmatch(r"-?(0|[1-9]\d*)", text):
        return int(text)
    try:
        in_python = re.sub(r"\b0(?=\d)", "0o", re.sub(r"(?<=[\da-fA-F])U\b", "", text)).replace("WARP_SZ", "32")
        return _evaluate(ast.parse(in_python, mode="eval").body)
    except (SyntaxError, KeyError):
        raise Unknown(text) from None


def _evaluate(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.UnaryOp(sign, operand):
            return _OPERATORS[type(sign)](_evaluate(operand))
        case ast.BinOp(left, sign, right):
            return _OPERATORS[type(sign)](_evaluate(left), _evaluate(right))
    raise KeyError(node)


def literal(text: str, as_type: Type) -> int:
    """Its bits."""
    if re.fullmatch(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}", text):
        if 4 * len(text[2:]) == as_type.bits or not as_type.is_float:
            return int(text[2:], 16)
        (value,) = struct.unpack(">f" if len(text) == 10 else ">d", bytes.fromhex(text[2:]))
    elif re.fullmatch(r"-?\d+(\.\d*|(?=[eE]))([eE][-+]?\d+)?", text):
        value = float(text)
    else:
        return integer(text)
    if as_type.mantissa not in (23, 52):
        raise Unknown(text)
    return int.from_bytes(struct.pack(">f" if as_type.bits == 32 else ">d", value))
