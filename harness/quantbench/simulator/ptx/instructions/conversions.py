"""cvt, between any two types."""

from quantbench.simulator.ptx.instructions.integers import clamp
from quantbench.simulator.ptx.lowering import Lowering, translates
from quantbench.simulator.ptx.program import FLUSHES, RELU, ROUNDINGS, SATURATES, STAYS_FINITE, TO_INTEGER
from quantbench.simulator.ptx.types import F32, FLOATS, INTEGERS, S32, U32, U64, Type

_TYPES = (*INTEGERS, "u8", "s8", *FLOATS, "tf32", "e4m3x2", "e5m2x2", "e2m1x2", "e2m3x2", "e3m2x2", "ue8m0x2")
_TO_INTEGER = ("rni", "rzi", "rmi", "rpi")


@translates("cvt")
def _convert(op: Lowering) -> None:
    if op.take("pack"):
        return _pack_saturated(op)
    to, source = op.type(*_TYPES), op.type(*_TYPES)
    if not (to.is_float or source.is_float):
        return _between_integers(op, to, source)
    flags = op.flags(ftz=FLUSHES, sat=SATURATES, relu=RELU, satfinite=STAYS_FINITE)
    if source.is_float and (whole := op.take(*_TO_INTEGER)):
        rounding, flags = _TO_INTEGER.index(whole), flags | TO_INTEGER
    else:
        op.require(to.is_float)
        rounding = ROUNDINGS.index(op.take(*ROUNDINGS) or "rn")
    handler = f"{'float' if source.is_float else 'integer'}_to_{'float' if to.is_float else 'integer'}"
    if to.count == source.count == 1:
        op.emit(handler, (to, source), *op.registers(source), flags=flags, rounding=rounding)
        return
    op.require(to.count == 2 and (source.count == 2 or source == F32))
    if source.count == 2:
        result, pair = op.registers(source)
        low, high = op.elements(pair, source.bits, 2)
    else:
        result, high, low = op.registers(source, source)
    op.pack(result, to.bits, [op.value(handler, (to, source), x, flags=flags, rounding=rounding) for x in (low, high)])


def _between_integers(op: Lowering, to: Type, source: Type) -> None:
    result, value = op.registers(source)
    if op.take("sat"):
        value = (
            op.value("min", U64, value, op.constant(2**63 - 1)) if source == U64 else op.value("move", source, value)
        )
        op.require(not (source == U64 and to == U64))
        clamp(op, result, value, to)
    elif to.bits <= source.bits:
        op.emit("move", to, result, value)
    elif source.is_signed and not to.is_signed:  # a wider register is then filled with zeros
        op.emit("move", to, result, op.value("move", source, value))
    else:
        op.emit("move", source, result, value)


def _pack_saturated(op: Lowering) -> None:
    op.need("sat")
    to = op.type("u16", "s16", "u8", "s8", "u4", "s4")
    op.need("s32")
    result, high, low, *rest = op.registers(S32, S32, *([U32] if op.take("b32") else []))
    elements = [op.value("move", S32, half) for half in (low, high)]
    for element in elements:
        clamp(op, element, element, to)
    op.pack(result, to.bits, [*elements, *rest])
