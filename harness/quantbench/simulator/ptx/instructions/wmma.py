"""wmma, which mma.h compiles to, as plain loads and stores and as mma.sync on tiles of 8 rows.

PTX leaves open which lane holds which element. Here a tile is held as mma.sync holds it: see core/matrix.h.
"""

from dataclasses import dataclass
from itertools import product

from quantbench.simulator.ptx.instructions.memory import locate
from quantbench.simulator.ptx.lowering import Lowering, translates
from quantbench.simulator.ptx.program import STAYS_FINITE
from quantbench.simulator.ptx.types import S32, TYPES, U32, U64, Type

_SHAPES = {"m16n16k16": (16, 16, 16), "m8n32k16": (8, 32, 16), "m32n8k16": (32, 8, 16), "m16n16k8": (16, 16, 8)}
_OPERANDS = ("a", "b")
_ELEMENTS = ("f16", "bf16", "tf32", "s8", "u8")
_SUMS = ("f32", "f16", "s32")
_ALL_LANES = 2**32 - 1


@dataclass(frozen=True)
class _Fragment:
    """A [m, k], B as [n, k], or the sums [m, n]."""

    name: str
    type: Type
    rows: int
    columns: int

    @classmethod
    def of(cls, name: str, of_type: Type, shape: tuple[int, int, int]) -> "_Fragment":
        m, n, k = shape
        return cls(name, of_type, *{"a": (m, k), "b": (n, k)}.get(name, (m, n)))

    @property
    def run(self) -> int:
        """The neighbouring elements of a row that one lane holds."""
        return 32 // self.type.bits if self.name in _OPERANDS else 2

    @property
    def distinct_registers(self) -> int:
        return self.rows * self.columns * self.type.bits // (32 * 32)

    @property
    def registers(self) -> int:
        """A float16 operand always has eight, some of them copies."""
        return 8 if self.name in _OPERANDS and self.type == TYPES["f16"] else self.distinct_registers

    def places(self) -> list[list[tuple[int, int]]]:
        """For each of lane 0's distinct registers, the row and column of each element."""
        tops, lefts = range(0, self.rows, 8), range(0, self.columns, 4 * self.run)
        corners = list(product(tops, lefts)) if self.name == "b" else [(top, left) for left in lefts for top in tops]
        places = [(top, left + step) for top, left in corners for step in range(self.run)]
        count = 32 // self.type.bits
        return [places[first : first + count] for first in range(0, len(places), count)]

    def within(self, top: int, left: int | None = None) -> list[int]:
        """Which registers hold these 8 rows, or 8 columns of them."""
        firsts = enumerate(elements[0] for elements in self.places())
        return [index for index, (row, column) in firsts if row == top and left in (None, column // 8 * 8)]


@translates("wmma")
def _wmma(op: Lowering) -> None:
    op.need("sync")
    op.need("aligned")
    shape, action = _SHAPES[op.need(*_SHAPES)], op.need("load", "store", "mma")
    if action == "mma":
        _multiply(op, shape)
        return
    name = op.need("a", "b", "c") if action == "load" else op.need("d")
    fragment = _Fragment.of(name, op.type(*(_ELEMENTS if name in _OPERANDS else _SUMS)), shape)
    op.emit("syncwarp", (), op.constant(_ALL_LANES))
    (_load if action == "load" else _store)(op, fragment)
    op.emit("syncwarp", (), op.constant(_ALL_LANES))


def _load(op: Lowering, fragment: _Fragment) -> None:
    values, address, *stride = op.operands(2, 3)
    results, bits = list(map(op.target, op.vector(values, fragment.registers))), fragment.type.bits
    addresses, fields = _addresses(op, fragment, address, stride)
    for result, of_elements in zip(results, addresses, strict=False):
        elements = [op.program.register() for _ in of_elements]
        for element, register in zip(elements, of_elements, strict=True):
            op.emit("load", Type(bits), register, element, **fields)
        op.pack(result, bits, elements)
    for index in range(len(addresses), len(results)):
        op.emit("move", U32, results[index], results[index % len(addresses)])


def _store(op: Lowering, fragment: _Fragment) -> None:
    address, values, *stride = op.operands(2, 3)
    addresses, fields = _addresses(op, fragment, address, stride)
    for text, of_elements in zip(op.vector(values, fragment.registers), addresses, strict=True):
        elements = op.elements(op.source(text, fragment.type), fragment.type.bits, len(of_elements))
        for element, register in zip(elements, of_elements, strict=True):
            op.emit("store", Type(fragment.type.bits), register, element, **fields)


def _addresses(
    op: Lowering, fragment: _Fragment, address: str, stride: list[str]
) -> tuple[list[list[int]], dict[str, int]]:
    """Of each element of each distinct register, and the fields that go with them."""

    def plus(start: int, steps: int, step: int) -> int:
        return op.value("mad", U64, steps, step, start)

    is_by_rows = (op.need("row", "col") == "row") != (fragment.name == "b")
    packed = fragment.columns if is_by_rows else fragment.rows
    length = op.value("move", U32, op.source(stride[0], U32)) if stride else op.constant(packed)
    element = op.constant(fragment.type.bits // 8)
    line = plus(op.constant(0), length, element)
    down, across = (line, element) if is_by_rows else (element, line)
    start, fields = locate(op, address)
    lane = op.target("%laneid")
    own_column = plus(op.constant(0), op.value("and", U32, lane, op.constant(3)), op.constant(fragment.run))
    start = plus(plus(start, op.value("shr", U32, lane, op.constant(2)), down), own_column, across)
    return [
        [plus(plus(start, op.constant(row), down), op.constant(column), across) for row, column in places]
        for places in fragment.places()
    ], fields


def _multiply(op: Lowering, shape: tuple[int, int, int]) -> None:
    op.need("row", "col")  # the loads have seen to the layouts
    op.need("row", "col")
    d = op.type(*_SUMS)
    a, b = (op.type(*_ELEMENTS), op.type(*_ELEMENTS)) if op.has(_ELEMENTS[1:]) else (TYPES["f16"], TYPES["f16"])
    types = d, a, b, op.type(*_SUMS)
    flags = op.flags(satfinite=STAYS_FINITE) if d == S32 else 0
    fragments = [_Fragment.of(name, of_type, shape) for name, of_type in zip("dabc", types, strict=True)]
    results, *sources = (
        [op.source(name, fragment.type) for name in op.vector(text, fragment.registers)]
        for text, fragment in zip(op.operands(4), fragments, strict=True)
    )
    sums = [op.program.register() for _ in results]  # since a result may also be a later tile's source
    m, n, k = shape
    for top, left in product(range(0, m, 8), range(0, n, 8)):
        tiles = zip(fragments, (sums, *sources), ((top, left), (top,), (left,), (top, left)), strict=True)
        registers = [held[index] for fragment, held, corner in tiles for index in fragment.within(*corner)]
        op.emit("mma", types, *registers, mode=k, offset=8, count=0, flags=flags)
    for result, total in zip(results, sums, strict=True):
        op.emit("move", U32, result, total)
