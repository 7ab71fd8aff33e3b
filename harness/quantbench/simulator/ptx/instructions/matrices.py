"""mma.sync, and moving its fragments."""

from dataclasses import replace

from quantbench.simulator.ptx.instructions.memory import locate
from quantbench.simulator.ptx.lowering import Lowering, translates
from quantbench.simulator.ptx.program import STAYS_FINITE, TRANSPOSED
from quantbench.simulator.ptx.types import F32, S32, TYPES, U16, U32, Type

# m and k, by the bits of an element.
_SHAPES = {
    32: {"m16n8k4": (16, 4), "m16n8k8": (16, 8)},
    16: {"m16n8k8": (16, 8), "m16n8k16": (16, 16)},
    8: {"m8n8k16": (8, 16), "m16n8k16": (16, 16), "m16n8k32": (16, 32)},
    4: {"m8n8k32": (8, 32), "m16n8k32": (16, 32), "m16n8k64": (16, 64)},
}
_ELEMENTS = ("f16", "bf16", "tf32", "e4m3", "e5m2", "e3m2", "e2m3", "e2m1", "s8", "u8", "s4", "u4")
_SUMS = ("f32", "f16", "s32")
# The counts of scales along k that each kind may have. The first is taken if none is stated.
_SCALED_KINDS = {"kind::mxf8f6f4": (1,), "kind::mxf4": (2,), "kind::mxf4nvf4": (2, 4)}
_PADDED_ROWS = {"b4x16_p64": Type(4), "b6x16_p32": Type(6)}
_E2M1_IN_A_BYTE = replace(TYPES["e2m1"], bits=8, padding=2)


def _is_warp_wide(op: Lowering) -> None:
    op.need("sync")
    op.need("aligned")


def _fragment(op: Lowering, text: str, of_type: Type, elements: int) -> list[int]:
    return [op.source(name, of_type) for name in op.vector(text, elements * of_type.bits // 32)]


@translates("mma")
def _mma(op: Lowering) -> None:
    _is_warp_wide(op)
    d, a, b, c = op.type(*_SUMS), op.type(*_ELEMENTS), op.type(*_ELEMENTS), op.type(*_SUMS)
    op.require(a.is_float == b.is_float == c.is_float == d.is_float)
    layouts = op.need("row", "col"), op.need("row", "col")
    if a == b == TYPES["f16"] and op.take("m8n8k4"):
        registers = _fragments(op, op.operands(4), (d, a, b, c), (8, 4, 4, 8))
        op.emit("volta_mma", (d, a, b, c), *registers, mode=(layouts[0] == "col") | (layouts[1] == "row") << 1)
        return
    kind = op.take("kind::f8f6f4", *_SCALED_KINDS)
    if kind and kind.endswith("f8f6f4"):
        a, b = (_E2M1_IN_A_BYTE if of_type.bits == 4 else of_type for of_type in (a, b))
    op.require(layouts == ("row", "col") and a.bits == b.bits)
    m, k = _SHAPES[a.bits][op.need(*_SHAPES[a.bits])]
    texts = op.operands(8 if kind in _SCALED_KINDS else 4)
    registers = _fragments(op, texts[:4], (d, a, b, c), (m // 4, m * k // 32, k // 4, m // 4))
    if kind not in _SCALED_KINDS:
        flags = op.flags(satfinite=STAYS_FINITE) if d == S32 else 0
        op.emit("mma", (d, a, b, c), *registers, mode=k, offset=m, count=0, flags=flags)
        return
    op.need("block_scale")
    op.require(c == d == F32 and k * a.bits == 256)
    counts = {f"scale_vec::{count}X": count for count in _SCALED_KINDS[kind]}
    count = counts[op.take(*counts) or next(iter(counts))]
    for scales, selectors in (texts[4:6], texts[6:8]):
        registers += [*_fragment(op, scales, U32, 1), *(op.source(text, U16) for text in op.vector(selectors, 2))]
    op.emit("mma", (d, a, b, op.type("ue8m0", "ue4m3")), *registers, mode=k, offset=m, count=count)


def _fragments(op: Lowering, texts: list[str], types: tuple[Type, ...], elements: tuple[int, ...]) -> list[int]:
    return [register for fragment in zip(texts, types, elements, strict=True) for register in _fragment(op, *fragment)]


@translates("ldmatrix", "stmatrix")
def _move_matrices(op: Lowering) -> None:
    _is_warp_wide(op)
    count, loads = int(op.need("x1", "x2", "x4")[1:]), op.opcode == "ldmatrix"
    shape, flags = op.need("m8n8", *(("m8n16", "m16n16") if loads else ("m16n8",))), op.flags(trans=TRANSPOSED)
    if shape == "m8n8":
        handler, element = "load_matrix" if loads else "store_matrix", op.type("b16")
    else:
        handler, count = "load_byte_matrix" if loads else "store_byte_matrix", count * (2 if shape == "m16n16" else 1)
        element = _PADDED_ROWS[op.need(*_PADDED_ROWS)] if loads and op.take("b8x16") else op.type("b8")
        op.require(count <= 4 and bool(flags) == (shape != "m8n16"))
    values, address = op.operands(2) if loads else reversed(op.operands(2))
    register, fields = locate(op, address)
    op.emit(handler, element, register, *_fragment(op, values, U32, count), count=count, flags=flags, **fields)


@translates("movmatrix")
def _transpose(op: Lowering) -> None:
    _is_warp_wide(op)
    for modifier in ("m8n8", "trans", "b16"):
        op.need(modifier)
    op.emit("transpose_matrix", (), *op.registers(U32))
