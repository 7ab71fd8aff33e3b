"""Integer arithmetic, bits and moves."""

from quantbench.simulator.ptx.lowering import Lowering, translates
from quantbench.simulator.ptx.program import DISCARDED
from quantbench.simulator.ptx.types import BITS, INTEGERS, S32, S64, SCALARS, SIGNED, TYPES, U32, U64, Type, integer

_WORDS = ("u32", "s32", "u64", "s64")
# A lane's own bit times the first, plus the second.
_LANE_MASKS = {"eq": (1, 0), "lt": (1, -1), "le": (2, -1), "ge": (-1, 0), "gt": (-2, 0)}
# The selectors that each mode of prmt stands for, by the low two bits of c.
_PERMUTATIONS = {
    "f4e": 0x6543_5432_4321_3210,
    "b4e": 0x0123_7012_6701_5670,
    "rc8": 0x3333_2222_1111_0000,
    "ecl": 0x3333_3222_3211_3210,
    "ecr": 0x3210_2210_1110_0000,
    "rc16": 0x3232_1010_3232_1010,
}
LESS, EQUAL, GREATER, UNORDERED = 1, 2, 4, 8
ORDERINGS = {"eq": EQUAL, "ne": LESS | GREATER, "lt": LESS, "le": LESS | EQUAL, "gt": GREATER, "ge": GREATER | EQUAL}


def clamp(op: Lowering, result: int, value: int, to: Type) -> None:
    """`value` is signed, in 64 bits."""
    least = -(1 << to.bits - 1) if to.is_signed else 0
    above = op.value("max", S64, value, op.constant(least))
    op.emit("min", S64, result, above, op.constant(min(least + (1 << to.bits), 2**63) - 1))


@translates("mov")
def _move(op: Lowering) -> None:
    if op.take("b128"):  # for clusterlaunchcontrol, which reads only the low half
        result, halves = op.operands(2)
        op.emit("move", U64, op.target(result), op.source(op.vector(halves, 2)[0], U64))
        return
    of_type = op.type("pred", *SCALARS)
    result, source = op.operands(2)
    if "," in result + source:
        parts = op.vector(result if "," in result else source)
        op.require(len(parts) in (2, 4))
        bits = of_type.bits // len(parts)
        if "," in source:
            op.pack(op.target(result), bits, [op.source(part, Type(bits)) for part in parts])
        else:
            whole = op.source(source, of_type)
            for index, part in enumerate(parts):
                op.emit("shr", U64 if of_type.bits > 32 else U32, op.target(part), whole, op.constant(bits * index))
    elif source.startswith("%lanemask_") and source[10:] in _LANE_MASKS:
        own = op.value("shl", U32, op.constant(1), op.target("%laneid"))
        op.emit("mad", U32, op.target(result), own, *map(op.constant, _LANE_MASKS[source[10:]]))
    elif source in ("%clock", "%clock64", "%globaltimer"):
        op.emit("clock", (), op.target(result))
    else:
        op.emit("move", U64, op.target(result.strip("{ }")), op.source(source.strip("{ }"), of_type))


@translates("add", "sub", "addc", "subc")
def _add(op: Lowering) -> None:
    if op.has(("s16x2", "u16x2")):
        return _on_pairs(op)
    of_type = op.type(*INTEGERS)
    result, a, b = op.registers(of_type, of_type)
    if op.opcode.endswith("c") or op.has(("cc",)):
        _carry(op, of_type, result, a, b)
    elif of_type == S32 and op.take("sat"):
        clamp(op, result, op.value(op.opcode, of_type, a, b), of_type)
    else:
        op.emit(op.opcode, of_type, result, a, b)


def _carry(op: Lowering, of_type: Type, result: int, a: int, b: int) -> None:
    flag = op.target("carry flag")
    carry_out, carry_in = flag if op.take("cc") else DISCARDED, flag if op.opcode.endswith("c") else op.constant(0)
    op.emit("add_with_carry", of_type, result, carry_out, a, b, carry_in, mode=op.opcode.startswith("sub"))


def _on_pairs(op: Lowering) -> None:
    half = TYPES[op.need("s16x2", "u16x2").removesuffix("x2")]
    result, a, b = op.registers(U32, U32)
    pairs = zip(op.elements(a, 16, 2), op.elements(b, 16, 2), strict=True)
    op.pack(result, 16, [op.value(op.opcode, half, *pair) for pair in pairs])


@translates("mul", "mad", "madc")
def _multiply(op: Lowering) -> None:
    part, of_type = op.need("lo", "hi", "wide"), op.type(*INTEGERS)
    op.require(part != "wide" or of_type.bits < 64)
    handler = "mad_high" if part == "hi" else "mad"
    if op.opcode == "mul":
        op.emit(handler, of_type, *op.registers(of_type, of_type), op.constant(0))
    elif op.opcode == "madc" or op.has(("cc",)):
        result, a, b, c = op.registers(of_type, of_type, of_type)
        _carry(op, of_type, result, op.value(handler, of_type, a, b, op.constant(0)), c)
    else:
        op.emit(handler, of_type, *op.registers(of_type, of_type, of_type))


@translates("mul24", "mad24")
def _multiply_24_bits(op: Lowering) -> None:
    shift, of_type = 16 if op.need("lo", "hi") == "hi" else 0, op.type("u32", "s32")
    result, a, b, *c = op.registers(*[of_type] * (3 if op.opcode == "mad24" else 2))
    product = op.value("mad", Type(24, of_type.is_signed), a, b, op.constant(0))
    op.emit("add", of_type, result, op.value("shr", S64, product, op.constant(shift)), c[0] if c else op.constant(0))


@translates("div", "rem", "min", "max")
def _binary(op: Lowering) -> None:
    if op.has(("s16x2", "u16x2")):
        return _on_pairs(op)
    of_type = op.type(*INTEGERS)
    result, a, b = op.registers(of_type, of_type)
    if of_type == S32 and op.opcode in ("min", "max") and op.take("relu"):
        op.emit("max", of_type, result, op.value(op.opcode, of_type, a, b), op.constant(0))
    else:
        op.emit(op.opcode, of_type, result, a, b)


@translates("abs")
def _absolute(op: Lowering) -> None:
    of_type = op.type(*SIGNED)
    op.emit("abs", of_type, *op.registers(of_type))


@translates("neg")
def _negate(op: Lowering) -> None:
    of_type = op.type(*SIGNED)
    result, a = op.registers(of_type)
    op.emit("sub", of_type, result, op.constant(0), a)


@translates("sad")
def _absolute_difference(op: Lowering) -> None:
    of_type = op.type(*INTEGERS)
    result, a, b, c = op.registers(of_type, of_type, of_type)
    difference = op.value("sub", of_type, op.value("max", of_type, a, b), op.value("min", of_type, a, b))
    op.emit("add", of_type, result, difference, c)


@translates("and", "or", "xor")
def _bitwise(op: Lowering) -> None:
    of_type = op.type("pred", *BITS)
    op.emit(op.opcode, of_type, *op.registers(of_type, of_type))


@translates("not")
def _not(op: Lowering) -> None:
    of_type = op.type("pred", *BITS)
    op.emit("xor", of_type, *op.registers(of_type), op.constant(-1))


@translates("cnot")
def _is_zero(op: Lowering) -> None:
    of_type = op.type(*BITS)
    op.emit("compare", of_type, *op.registers(of_type), op.constant(0), mode=EQUAL)


@translates("lop3")
def _look_up(op: Lowering) -> None:
    op.need("b32")
    result, *sources, table = op.operands(5)
    op.emit("lop3", U32, op.target(result), *(op.source(text, U32) for text in sources), mode=integer(table) & 0xFF)


@translates("shl", "shr")
def _shift(op: Lowering) -> None:
    of_type = op.type(*BITS, *(INTEGERS if op.opcode == "shr" else ()))
    op.emit(op.opcode, of_type, *op.registers(of_type, U32))


def _at_most_32(op: Lowering, amount: int) -> int:
    if op.need("wrap", "clamp") == "wrap":
        return op.value("and", U32, amount, op.constant(31))
    return op.value("min", U32, amount, op.constant(32))


@translates("shf")
def _funnel_shift(op: Lowering) -> None:
    op.need("b32")
    result, low, high, amount = op.registers(U32, U32, U32)
    amount = _at_most_32(op, amount)
    if op.need("l", "r") == "l":
        amount = op.value("sub", U32, op.constant(32), amount)
    op.emit("shr", U64, result, op.value("concatenate", U32, low, high), amount)


@translates("szext")
def _extend(op: Lowering) -> None:
    of_type = op.type("u32", "s32")
    result, a, bits = op.registers(of_type, U32)
    op.emit("bfe", of_type, result, a, op.constant(0), _at_most_32(op, bits))


@translates("prmt")
def _permute(op: Lowering) -> None:
    op.need("b32")
    result, a, b, selectors = op.registers(U32, U32, U32)
    if mode := op.take(*_PERMUTATIONS):
        shift = op.value("shl", Type(2), selectors, op.constant(4))
        selectors = op.value("shr", U64, op.constant(_PERMUTATIONS[mode]), shift)
    op.emit("prmt", U32, result, a, b, selectors)


@translates("bfe")
def _extract_field(op: Lowering) -> None:
    of_type = op.type(*_WORDS)
    op.emit("bfe", of_type, *op.registers(of_type, U32, U32))


@translates("bfi")
def _insert_field(op: Lowering) -> None:
    of_type = op.type("b32", "b64")
    op.emit("bfi", of_type, *op.registers(of_type, of_type, U32, U32))


@translates("popc", "clz", "brev")
def _on_bits(op: Lowering) -> None:
    of_type = op.type("b32", "b64")
    op.emit(op.opcode, of_type, *op.registers(of_type))


@translates("bfind")
def _find_highest_bit(op: Lowering) -> None:
    of_type = op.type(*_WORDS)
    result, a = op.registers(of_type)
    if of_type.is_signed:
        a = op.value("xor", of_type, a, op.value("shr", of_type, a, op.constant(63)))
    zeros = op.value("clz", of_type.whole, a)
    if op.take("shiftamt"):
        is_zero = op.value("compare", of_type, a, op.constant(0), mode=EQUAL)
        op.emit("select", U32, result, op.constant(-1), zeros, is_zero)
    else:
        op.emit("sub", U32, result, op.constant(of_type.bits - 1), zeros)


@translates("dp4a", "dp2a")
def _dot(op: Lowering) -> None:
    count = int(op.opcode[2])
    left, right = Type(32 // count, op.type("u32", "s32").is_signed), Type(8, op.type("u32", "s32").is_signed)
    result, a, b, c = op.registers(U32, U32, U32)
    if count == 2 and op.need("lo", "hi") == "hi":
        b = op.value("shr", U32, b, op.constant(16))
    op.emit("dot", (left, right), result, a, b, c, count=count)


@translates(*(f"v{name}{count}" for name in ("add", "sub", "min", "max", "absdiff", "set") for count in (2, 4)))
def _on_small_elements(op: Lowering) -> None:
    """What __vsub4 and its kin become. Selectors on the operands are unknown."""
    name, count = op.opcode[1:-1], int(op.opcode[-1])
    bits = 32 // count
    *to, left, right = (Type(bits, op.type("u32", "s32").is_signed) for _ in range(2 if name == "set" else 3))
    result, a, b, c = op.registers(U32, U32, U32)
    mode = ORDERINGS[op.need(*ORDERINGS)] if name == "set" else 0
    saturates, values = bool(to) and op.take("sat"), []
    for x, y in zip(op.elements(a, bits, count), op.elements(b, bits, count), strict=True):
        handler = {"set": "compare", "absdiff": "sub"}.get(name, name)
        values.append(op.value(handler, S64, op.value("move", left, x), op.value("move", right, y), mode=mode))
        if name == "absdiff":
            op.emit("abs", S64, values[-1], values[-1])
        if saturates:
            clamp(op, values[-1], values[-1], to[0])
    if op.take("add"):
        for value in values:
            c = op.value("add", U32, c, value)
        op.emit("move", U32, result, c)
    else:
        op.pack(result, bits, values)
